"""Holding a communication strategy to its contract, on real processes."""

import contextlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from moe_contracts import MoEEnvironment
from moe_core.comm import Communication
from moe_core.config.limits import check_size
from moe_core.resolution import detect_environment
from moe_core.resolution.discovery import all_strategies, reference_unit
from moe_core.resolution.strategy import Strategy

from ..case import MAX_RANKS, Case
from ..judge import Judge
from ..ranks import RankPool
from ..report import CaseResult, UnitReport
from ..runner import planned_cases, run_cases
from ..subject import Subject
from .checks import CHECKS


def check_strategy(
    strategy: str | Strategy,
    *,
    ranks: int | RankPool = 2,
    checks: Collection[str] = (),
    case: str | None = None,
    seed: int = 0,
    environment: MoEEnvironment | None = None,
    on_result: Callable[[CaseResult], None] | None = None,
) -> UnitReport:
    """As `check_unit`. The ranks are CPU processes, which import the strategy's module.

    With `environment`, pass a pool on whose ranks a test double of the provider is installed.
    """
    found = strategy_named(strategy) if isinstance(strategy, str) else strategy
    if found is None:
        known = ", ".join(one.name for one in all_strategies())
        raise ValueError(f"unknown strategy {strategy!r}; known: {known}")
    for name in set(checks) - set(CHECKS):
        raise ValueError(f"unknown check {name!r}; a strategy's are {', '.join(CHECKS)}")
    replayed = None if case is None else Case.parse(case).but(strategy=found.name)
    if replayed and len(checks) != 1:
        raise ValueError("replaying a case takes exactly one check")
    pool = ranks if isinstance(ranks, RankPool) else RankPool(ranks)  # it starts on first use
    if replayed and replayed.ranks != pool.size:
        pool = RankPool(replayed.ranks)
    check_size("ranks", pool.size, MAX_RANKS, least=2)

    subject = subject_of(found, environment or detect_environment(), pool.size, seed)
    selected = [check for name, check in CHECKS.items() if name in checks or not checks]
    plan = [(selected[0], replayed)] if replayed else planned_cases(subject, selected)
    judge = Judge(subject, pool, has_double=environment is not None, shrinks=False)
    with contextlib.nullcontext() if pool is ranks else pool:
        report = run_cases(judge, plan, on_result)
    refusals = [result.detail for result in report.results if result.status == "refused"]
    not_run = refusals[0] if len(refusals) == len(report.results) else ""
    return replace(report, unit=found.__name__, family=found.name, not_run=not_run)


def subject_of(
    strategy: Strategy, environment: MoEEnvironment, ranks: int = 2, seed: int = 0
) -> Subject:
    return Subject(
        unit=reference_unit(),
        strategy=strategy,
        device=torch.device("cpu"),
        environment=environment,
        ranks=ranks,
        seed=seed,
    )


def strategy_named(name: str) -> Strategy | None:
    """By its name, or by "module:Class" for one that is not installed."""
    if ":" not in name:
        known = all_strategies(include_abstract=True)
        return next((s for s in known if name.upper() in (s.name, s.__name__.upper())), None)
    try:
        found = pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ValueError(str(error)) from None
    return found if isinstance(found, type) and issubclass(found, Communication) else None
