"""Choosing a strategy. Pure, like the choice of a unit."""

import inspect
from collections.abc import Mapping

from moe_contracts import MoEDeployment, MoEEligibility, MoEProblem, MoERejectReason
from moe_core.comm.base import Communication, LocalCommunication

from .discovery import all_strategies, broken_strategies
from .eligibility import judge_strategy
from .report import CommunicationReport, MoERejection, MoEResolutionError, plugin_rejections

Strategy = type[Communication]


def choose_strategy(
    problem: MoEProblem,
    deployment: MoEDeployment,
    requested: str | None,
    *,
    low_precision: bool,
    has_adapters: bool,
    reduce_results: bool,
    failed: Mapping[Strategy, str],
) -> tuple[Strategy | None, CommunicationReport]:
    """`failed` has those that could not be built on these ranks, and why."""
    rejected = plugin_rejections(broken_strategies()) if requested is None else []
    if requested is None:
        candidates = [s for s in all_strategies() if s.auto_priority is not None]
    else:
        candidates = [find_strategy(requested)]
    if deployment.ep_size * deployment.tp_size == 1:
        return LocalCommunication, CommunicationReport(strategy="LOCAL", detail="one rank")
    needs_exchange = deployment.use_dp or deployment.external_comm_required
    if not needs_exchange:
        candidates = [s for s in candidates if reduce_results and s.supports_shared_tokens]

    for strategy in candidates:
        verdict = judge_strategy(strategy, problem, deployment, low_precision, has_adapters)
        if verdict and strategy in failed:
            verdict = MoEEligibility.refuse(MoERejectReason.PROBE_FAILED, failed[strategy])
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
    if needs_exchange:
        detail = "; ".join(rejection.describe() for rejection in rejected)
        return None, CommunicationReport(strategy="none", detail=detail, rejected=tuple(rejected))
    return LocalCommunication, CommunicationReport(
        strategy="LOCAL", detail="every rank has every token", rejected=tuple(rejected)
    )


def find_strategy(name: str) -> Strategy:
    named = [s for s in all_strategies(include_abstract=True) if s.name == name.strip().upper()]
    complete = [s for s in named if not inspect.isabstract(s)]
    if len(complete) > 1:
        paths = " and ".join(f"{s.__module__}.{s.__qualname__}" for s in complete)
        raise MoEResolutionError(f"different strategies have the name {named[0].name}: {paths}")
    if complete:
        return complete[0]
    if named:
        missing = ", ".join(sorted(named[0].__abstractmethods__))
        raise MoEResolutionError(f"{named[0].name} does not define its abstract methods: {missing}")
    known = ", ".join(sorted({s.name for s in all_strategies()}))
    raise MoEResolutionError(
        f"unknown communication_method {name!r}; known: {known}"
        + "".join(
            f"\n  {rejection.describe()}" for rejection in plugin_rejections(broken_strategies())
        )
    )
