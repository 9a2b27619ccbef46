"""Running checks on a unit."""

import contextlib
import inspect
import pkgutil
import platform
import random
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from importlib import metadata
from typing import get_args

import torch

from moe_contracts import MoEEnvironment, MoEImplBase
from moe_core.config.dtypes import checked_dtype
from moe_core.config.hardware import describe_hardware
from moe_core.config.limits import check_size
from moe_core.resolution import all_units, detect_environment
from moe_core.resolution.discovery import broken_plugins
from moe_core.resolution.resolve import find_units

from .case import MAX_RANKS, Case
from .catalog import ACTIVATION_FORMATS, FORMATS, base_name
from .checks import CHECKS
from .fuzz import FUZZED, draw_case, draw_together
from .judge import Judge
from .ranks import RankPool
from .report import CaseResult, Label, UnitReport
from .subject import Size, Subject
from .trial import Check

Unit = type[MoEImplBase]
Plan = Iterable[tuple[Check, Case]]


def check_unit(
    unit: str | Unit,
    *,
    device: str | torch.device = "cpu",
    checks: Collection[str] = (),
    formats: Collection[str] = (),
    dtypes: Collection[str] = (),
    size: Size | None = None,
    ranks: int | RankPool = 1,
    case: str | None = None,
    fuzz_seconds: float = 0,
    seed: int = 0,
    environment: MoEEnvironment | None = None,
    on_result: Callable[[CaseResult], None] | None = None,
) -> UnitReport:
    """Hold one unit to its contract. An empty filter selects everything.

    `size` is "small" under Triton's interpreter and "normal" otherwise; "large" adds cases that
    take gigabytes. `case` replays one case. `fuzz_seconds` draws cases in place of the fixed ones.
    `environment` stands in for this machine, so that a unit can run against a test double of its
    provider; such a run earns only "interface checked". `on_result` sees each case as it ends.
    """
    _check_arguments(checks, formats, dtypes, size)
    replayed = None if case is None else Case.parse(case)
    if replayed and (len(checks) != 1 or fuzz_seconds):
        raise ValueError("replaying a case takes exactly one check, and no fuzzing")
    pool = ranks if isinstance(ranks, RankPool) else RankPool(ranks)  # it starts on first use
    check_size("ranks", pool.size, MAX_RANKS)
    if replayed and replayed.ranks != pool.size:
        pool = RankPool(replayed.ranks)
    units = units_named(unit)
    if len(units) != 1:
        raise ValueError(f"{unit} is a family; name one of {', '.join(u.__name__ for u in units)}")
    subject = Subject(
        unit=units[0],
        device=(device := _usable(device)),
        environment=environment or detect_environment(device),
        formats=tuple(formats),
        dtypes=tuple(map(checked_dtype, dtypes)),
        ranks=pool.size,
        seed=seed,
    )
    subject = replace(subject, size=size or ("small" if subject.is_interpreted else "normal"))

    selected = [check for name, check in CHECKS.items() if name in checks or not checks]
    plan: Plan
    if replayed:
        plan = [(selected[0], replayed)]
    elif fuzz_seconds:
        plan = _drawn(subject, selected, fuzz_seconds)
    else:
        plan = planned_cases(subject, selected)
    judge = Judge(subject, pool, has_double=environment is not None, shrinks=not replayed)
    with contextlib.nullcontext() if pool is ranks else pool:
        return run_cases(judge, plan, on_result)


def planned_cases(subject: Subject, checks: Iterable[Check] = CHECKS.values()) -> Plan:
    return ((check, case) for check in checks for case in dict.fromkeys(check.cases(subject)))


def run_cases(
    judge: Judge, plan: Plan, on_result: Callable[[CaseResult], None] | None = None
) -> UnitReport:
    started, results = time.perf_counter(), []
    for check, case in plan:
        results.append(judge(check, case))
        if on_result:
            on_result(results[-1])

    subject, env = judge.subject, judge.subject.environment
    label: Label = "interpreted" if subject.is_interpreted else "ran"
    # Only a test double can give a CPU build of torch a CUDA device.
    has_no_gpu = subject.device.type == "cuda" and not torch.backends.cuda.is_built()
    return UnitReport(
        unit=subject.unit.__name__,
        family=subject.unit.family,
        label="interface checked" if judge.has_double or has_no_gpu else label,
        architecture=f"sm_{env.sm}" if env.sm else env.device_type,
        device=describe_hardware(subject.device),
        versions=_versions(subject),
        size=subject.size,
        ranks=subject.ranks,
        seed=subject.seed,
        not_run=subject.refusal,
        seconds=time.perf_counter() - started,
        results=tuple(results),
    )


def units_named(name: str | Unit) -> tuple[Unit, ...]:
    """A class, a class name, a family, or "module:Class" for a unit that is not installed."""
    found: object = name
    if isinstance(name, str) and ":" in name:
        try:
            found = pkgutil.resolve_name(name)
        except AttributeError as error:
            raise ValueError(str(error)) from None
    elif isinstance(name, str):
        abstract = filter(inspect.isabstract, all_units(include_abstract=True))
        units = tuple(u for u in abstract if u.__name__.upper() == name.upper()) or find_units(name)
        if not units:
            errors = {plugin.upper(): error for plugin, error in broken_plugins().items()}
            raise ImportError(f"the plug-in {name} is broken: {errors[name.strip().upper()]}")
        return units
    if not (isinstance(found, type) and issubclass(found, MoEImplBase)):
        raise ValueError(f"{name} is not a subclass of MoEImplBase")
    return (found,)


def _drawn(subject: Subject, checks: list[Check], seconds: float) -> Plan:
    if not (checks := [check for check in checks if check.name in FUZZED]):
        raise ValueError(f"the checks that can be fuzzed are {', '.join(FUZZED)}")
    rng, deadline = random.Random(subject.seed), time.monotonic() + seconds
    while subject.accepted:
        check = rng.choice(checks)
        draw = draw_together if check.name == "together" else draw_case
        yield check, draw(subject, rng).but(**FUZZED[check.name])
        if time.monotonic() >= deadline:
            return


def _check_arguments(
    checks: Collection[str], formats: Collection[str], dtypes: Collection[str], size: Size | None
) -> None:
    if strings := [given for given in (checks, formats, dtypes) if isinstance(given, str)]:
        raise TypeError(f"a filter is a list of names, not the string {strings[0]!r}")
    labels = {f"{base_name(w)}+{x}" for w in FORMATS for x in ACTIVATION_FORMATS}
    filters: list[tuple[str, Collection[str], Collection[str]]] = [
        ("check", checks, CHECKS),
        ("format", set(formats) - labels, FORMATS),
        ("size", [size] if size else [], get_args(Size)),
    ]
    for kind, given, known in filters:
        for name in set(given) - set(known):
            raise ValueError(f"unknown {kind} {name!r}; known: {', '.join(known)}")


def _usable(name: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name}: {error}") from None


def _versions(subject: Subject) -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(metadata.PackageNotFoundError):  # a plain checkout has no metadata
        versions["moe-core"] = metadata.version("moe-core")
    installed = dict(subject.environment.providers or ())
    return versions | {
        p.module: installed[p.module] for p in subject.tested.providers if p.module in installed
    }
