"""Choosing a strategy. Pure, like the choice of a unit."""

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoERejectReason
from moe_core.comm.base import STRATEGY_REGISTRY, Communication, LocalCommunication

from .report import CommunicationReport, MoERejection, MoEResolutionError


def choose_strategy(
    problem: MoEProblem, deployment: MoEDeployment, requested: str | None, low_precision: bool
) -> tuple[type[Communication], CommunicationReport]:
    candidates = _candidates(requested)
    if deployment.ep_size * deployment.tp_size == 1:
        return LocalCommunication, CommunicationReport(strategy="LOCAL", detail="one rank")
    if not deployment.use_dp and not deployment.external_comm_required:
        detail = "every rank has every token"
        return LocalCommunication, CommunicationReport(strategy="LOCAL", detail=detail)

    rejected: list[MoERejection] = []
    for strategy in candidates:
        verdict = strategy.can_implement(problem, deployment)
        if verdict and low_precision and not strategy.supports_low_precision_combine:
            verdict = MoEEligibility.refuse(
                MoERejectReason.OPTION_UNSUPPORTED, "it has no use_low_precision_moe_combine"
            )
        elif verdict and verdict.by_name_only and requested is None:
            verdict = MoEEligibility.refuse(
                MoERejectReason.BY_NAME_ONLY, verdict.detail or "it runs this only if named"
            )
        if verdict.reason is None:
            how = "auto" if requested is None else "pinned"
            detail = f"{how}; {verdict.detail}" if verdict.detail else how
            report = CommunicationReport(
                strategy=strategy.name, detail=detail, rejected=tuple(rejected)
            )
            return strategy, report
        rejected.append(
            MoERejection(name=strategy.name, reason=verdict.reason, detail=verdict.detail)
        )
    raise MoEResolutionError("; ".join(rejection.describe() for rejection in rejected))


def _candidates(requested: str | None) -> list[type[Communication]]:
    strategies = [s for s in STRATEGY_REGISTRY.ranked() if s is not LocalCommunication]
    if requested is None:
        return [s for s in strategies if s.auto_priority is not None]
    named = [s for s in strategies if s.name == requested.strip().upper()]
    if not named:
        known = ", ".join(sorted({s.name for s in strategies}))
        raise MoEResolutionError(f"unknown communication_method {requested!r}; known: {known}")
    if len(named) > 1:
        paths = " and ".join(f"{s.__module__}.{s.__qualname__}" for s in named)
        raise MoEResolutionError(f"different strategies have the name {named[0].name}: {paths}")
    return named
