"""Choosing a unit. Pure: it sees only its arguments and the units that are defined."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

from moe_contracts import MoEDeployment, MoEEligibility, MoEImplBase, MoEProblem, MoERejectReason

from .discovery import all_units, broken_plugins
from .eligibility import judge
from .report import MoERejection, MoEResolutionError, MoEResolutionReport, plugin_rejections

Unit = type[MoEImplBase]
AUTO = "AUTO"


def resolve(
    problem: MoEProblem,
    deployment: MoEDeployment,
    requested: str | Unit = AUTO,
    *,
    allow_degradation: bool = False,
    failed_probes: Mapping[Unit, str] | None = None,
) -> MoEResolutionReport:
    """`requested` is AUTO, a family, a class name or a class. No winner is no error here."""
    name = requested.strip() if isinstance(requested, str) else requested.__name__
    is_auto = name.upper() == AUTO
    verdicts: dict[Unit, MoEEligibility] = {}
    for unit in all_units() if is_auto else find_units(requested):
        verdict = judge(unit, problem, deployment)
        if verdict and failed_probes and unit in failed_probes:
            verdict = MoEEligibility.refuse(MoERejectReason.PROBE_FAILED, failed_probes[unit])
        elif verdict and is_auto and (unit.auto_priority is None or verdict.by_name_only):
            detail = "it can run this, but only if named" + (
                verdict.detail and f" ({verdict.detail})"
            )
            verdict = MoEEligibility.refuse(MoERejectReason.BY_NAME_ONLY, detail)
        verdicts[unit] = verdict

    rejected = [
        MoERejection(name=unit.__name__, reason=verdict.reason, detail=verdict.detail)
        for unit, verdict in verdicts.items()
        if verdict.reason is not None
    ]
    if is_auto or not verdicts:
        rejected += plugin_rejections(broken_plugins())
    eligible = [unit for unit, verdict in verdicts.items() if verdict]
    report = MoEResolutionReport(
        problem=problem,
        deployment=deployment,
        requested=name,
        unit_class=None,
        selected_by="failed",
        eligible=tuple(unit.__name__ for unit in eligible),
        rejected=tuple(rejected),
    )
    if eligible:
        winner, verdict = eligible[0], verdicts[eligible[0]]
        if isinstance(requested, str):
            _check_name_is_unique(winner.__name__, eligible)
        return replace(
            report,
            unit_class=winner,
            selected_by="auto" if is_auto else "pinned",
            activation_format=verdict.activation_format,
            notes=(verdict.detail,) if verdict.detail else (),
        )
    if allow_degradation and not is_auto:
        fallback = resolve(problem, deployment, failed_probes=failed_probes)
        if fallback.unit_class is not None:
            refusals = tuple(dict.fromkeys(report.rejected + fallback.rejected))
            return replace(fallback, requested=name, selected_by="degraded", rejected=refusals)
    return report


def winner_of(report: MoEResolutionReport) -> Unit:
    if report.unit_class is None:
        raise MoEResolutionError(report.describe(), report)
    return report.unit_class


def find_units(requested: str | Unit) -> tuple[Unit, ...]:
    """The units that a name stands for. None at all only if it is a broken plug-in's name."""
    if isinstance(requested, str):
        key = requested.strip().upper()
        named = [unit for unit in all_units(include_abstract=True) if unit.__name__.upper() == key]
        family = [unit for unit in all_units(include_abstract=True) if unit.family.upper() == key]
        _check_name_is_unique(key, named)
        matches = named or (family if key else [])
    else:
        key, matches = requested.__name__.upper(), [requested]
    if complete := tuple(unit for unit in matches if not inspect.isabstract(unit)):
        return complete
    if matches:
        missing = ", ".join(sorted(matches[0].__abstractmethods__))
        raise TypeError(f"{matches[0].__name__} does not define its abstract methods: {missing}")
    if key in (plugin.upper() for plugin in broken_plugins()):
        return ()
    families = sorted({unit.family.upper() for unit in all_units() if unit.family})
    names = sorted({unit.__name__ for unit in all_units()})
    raise MoEResolutionError(
        f"unknown moe_backend {requested!r}. Choose AUTO, a family ({', '.join(families)}) "
        f"or a unit ({', '.join(names)})"
        + "".join(
            f"\n  {rejection.describe()}" for rejection in plugin_rejections(broken_plugins())
        )
    )


def check_backend_name(requested: str | Unit) -> None:
    if str(requested).strip().upper() != AUTO:
        find_units(requested)


def _check_name_is_unique(name: str, units: list[Unit]) -> None:
    namesakes = [unit for unit in units if unit.__name__.upper() == name.upper()]
    if len(namesakes) > 1:
        paths = " and ".join(f"{unit.__module__}.{unit.__qualname__}" for unit in namesakes)
        raise MoEResolutionError(f"different units have the name {namesakes[0].__name__}: {paths}")
