"""What a unit is, apart from what it computes."""

import contextlib
import difflib
import inspect
import os
import sys
from collections.abc import Iterator, Set
from dataclasses import FrozenInstanceError, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from moe_contracts import (
    ANY_WEIGHT_FORMAT,
    MoEEnvironment,
    MoEImplBase,
    MoEInputRequirement,
    MoEProblem,
    MoERejectReason,
    MoESchedulerKind,
    MoEStaticCapability,
    WeightFormat,
    is_moe_weight_owner,
)
from moe_contracts.unit import UNIT_REGISTRY, check_declarations
from moe_core.layer import live_layers

from ..case import Case
from ..catalog import ACTIVATIONS, DTYPES, FORMATS
from ..inputs import make_logits
from ..subject import Subject
from ..trial import Broken, Skipped, Trial, check, must_raise, require
from .routing import routed_expectation

_OTHER_MACHINES = (
    MoEEnvironment(),
    *(MoEEnvironment(device_type="cuda", sm=sm) for sm in (None, 75, 80, 90, 100, 120)),
)
_OPTIONAL = (
    *("family", "auto_priority", "capabilities", "input_requirement", "providers"),
    *("scheduler_kind", "route", "run_borrowed", "tuning_choices"),
)
_RECORDS = (MoEStaticCapability, MoEInputRequirement, MoESchedulerKind)


@check("declarations", lambda subject: [Case()])
def _declarations(trial: Trial) -> None:
    """a unit defines its four methods, declares itself as data and inherits from no unit"""
    unit = trial.subject.unit
    missing = ", ".join(sorted(unit.__abstractmethods__))
    require(not missing, f"it does not define its abstract methods: {missing}")
    for other in UNIT_REGISTRY.ranked():
        require(other not in unit.__mro__[1:], f"it inherits from the unit {other.__name__}")
    check_declarations(unit)  # again: they may have been assigned since the class was defined
    for name in ("can_implement", "run_borrowed", "tuning_choices"):
        is_unbound = {"self", "cls"} & inspect.signature(getattr(unit, name)).parameters.keys()
        require(not is_unbound, f"{name} is called on the class, so it needs @classmethod")
    _check_spelling(unit)
    _check_format_names(unit.capabilities.weight_formats - {ANY_WEIGHT_FORMAT})


def _check_spelling(unit: type[MoEImplBase]) -> None:
    """A misspelt declaration is never read, so the default would silently apply."""
    defaults = {name: inspect.getattr_static(MoEImplBase, name) for name in _OPTIONAL}
    unset = [name for name in _OPTIONAL if inspect.getattr_static(unit, name) is defaults[name]]
    for name in sorted(set(dir(unit)) - set(dir(MoEImplBase))):
        kind = type(inspect.getattr_static(unit, name))
        meant = [n for n in unset if kind is type(defaults[n]) and kind in _RECORDS]
        meant += difflib.get_close_matches(name.lower(), unset, cutoff=0.8)
        if meant and not name.startswith("_"):
            raise Broken(
                f"nothing reads its {name}: is that {meant[0]}? If not, start its name with _"
            )


def _check_format_names(declared: Set[str]) -> None:
    known = set().union(*(weight_format.features for weight_format in FORMATS.values()))
    if unknown := declared - known:
        names = f"{', '.join(sorted(unknown))}; the kit knows {', '.join(sorted(known))}"
        # The other names may be features of a format of the author's own.
        require(unknown & _format_names(WeightFormat), f"no WeightFormat is named {names}")
        raise Skipped(f"there are no cases for the weight formats {names}")


def _format_names(base: type[Any]) -> set[str]:
    return {vars(base).get("name", "")}.union(*map(_format_names, base.__subclasses__()))


@contextlib.contextmanager
def _machine_queries() -> Iterator[set[str]]:
    """Collects the calls that ask about this machine's GPUs or environment variables."""
    found: set[str] = set()

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if event != "call":
            return
        module = frame.f_globals.get("__name__", "")
        if module.startswith(torch.cuda.__name__):
            found.add(f"{module}.{frame.f_code.co_name}")
        elif module == os.__name__ and frame.f_locals.get("self") is os.environ:
            found.add("os.environ")

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield found
    finally:
        sys.setprofile(before)


def _questions(subject: Subject) -> list[tuple[Subject, MoEProblem]]:
    cases = [Case(dtype=dtype, format=name) for dtype in DTYPES for name in FORMATS]
    cases += [Case(activation=name, bias=True) for name in ACTIVATIONS]
    cases += [Case(hidden=1, width=1), Case(experts=1024, top_k=32, hidden=7168, width=2048)]
    subjects = [subject, *(replace(subject, environment=env) for env in _OTHER_MACHINES)]
    return [(asked, case.problem) for asked in subjects for case in cases + subject.each_kernel]


@check("eligibility", lambda subject: [Case()])
def _eligibility(trial: Trial) -> None:
    """can_implement is a pure function, and answers for machines that are not here"""
    if inspect.isabstract(trial.subject.unit):
        raise Skipped("it is abstract")
    questions = _questions(trial.subject)
    answers = [asked.verdict(problem) for asked, problem in questions]
    for (asked, _), answer in zip(questions, answers, strict=True):
        env = asked.environment
        broken = answer.reason is MoERejectReason.PLUGIN_BROKEN
        require(not broken, f"for {env.device_type} with sm={env.sm}, {answer.detail}")
    with _machine_queries() as calls:
        again = [asked.verdict(problem) for asked, problem in reversed(questions)]
    require(not calls, f"can_implement uses {', '.join(sorted(calls))}, not deployment.env")
    require(again[::-1] == answers, "can_implement answered the same question in two ways")


@check("construction", lambda subject: subject.first)
def _construction(trial: Trial) -> None:
    """a unit is no layer: the wrapper builds it in one step"""
    unit_class, others = trial.subject.unit, set(live_layers())
    has_name = unit_class in UNIT_REGISTRY.ranked()
    layer = trial.build(moe_backend=unit_class.__name__) if has_name else trial.build()
    unit = layer.backend
    require(type(unit) is unit_class, f"naming it built {type(unit).__name__}")
    require(set(live_layers()) - others == {layer}, "building it registered a layer of its own")
    owners = [module for module in layer.modules() if is_moe_weight_owner(module)]
    require(owners == [unit], "loaders would not find it as the layer's one weight owner")
    with must_raise(NotImplementedError, "calling the unit as a layer"):
        unit(trial.batch.x)
    with must_raise(TypeError, "building it alone", unit_class.__name__, "create_moe"):
        unit_class(unit.setup)
    for name in ("binding", "setup", "weights"):
        with must_raise(AttributeError, f"replacing its {name}"):
            setattr(unit, name, getattr(unit, name))
    with must_raise(FrozenInstanceError, "changing its binding"):
        setattr(unit.binding, "slot_start", 1)  # noqa: B010


@check("returns", lambda subject: subject.first)
def _returns(trial: Trial) -> None:
    """quantize_input returns rows and their scales or None, and run_moe returns a tensor"""
    # The layer does not check these types, so later checks would fail with obscure errors.
    unit = trial.layer.backend
    pair: object = unit.quantize_input(trial.batch.x.to(trial.device, copy=True))
    match pair:
        case (Tensor(), Tensor() | None):
            result: object = unit.run_moe(trial.context(unit, trial.batch))
            require(isinstance(result, Tensor), f"run_moe returned a {type(result).__name__}")
        case _:
            raise Broken(f"quantize_input returned a {type(pair).__name__}, not (rows, scales)")


@check(
    "pinned", lambda subject: [case.but(output_dtype="fp32", tokens=5) for case in subject.first]
)
def _pinned(trial: Trial) -> None:
    """a subclass of ConfigurableMoE that pins the unit keeps every argument of forward"""
    layer = trial.layer  # the kit builds every layer as such a subclass
    require(type(layer.backend) is trial.subject.unit, "pinning it chose another unit")
    case, x = trial.case, trial.batch.x.to(trial.device)
    logits = make_logits(case)
    batch, decided = routed_expectation(trial, logits)
    result = layer(
        x,
        logits.to(trial.device),
        input_ids=torch.zeros(case.tokens, dtype=torch.long, device=trial.device),
        all_rank_num_tokens=[case.tokens],
        use_dp_padding=False,
        output_dtype=trial.output_dtype,
    )
    trial.verify(result[decided], trial.expect(batch)[decided])


CHECKS = (_declarations, _eligibility, _construction, _returns, _pinned)
