"""The ways of calling a unit: directly, on odd tensors or borrowed weights, sharded, tuned."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moe_contracts import MoEBorrowedWeights, MoESchedulerKind, MoEUnitSetup
from moe_contracts.unit import build_unit
from moe_contracts.weight_owner import load_slots
from moe_core.resolution.eligibility import judge

from ..case import Case
from ..catalog import ACTIVATIONS, DTYPES
from ..inputs import Batch
from ..subject import Subject
from ..trial import Refused, Skipped, Trial, check, declined, must_raise, require, same_bits
from ..weights import Experts, experts_for


def _contract_cases(subject: Subject) -> Iterator[Case]:
    for case, dtype in zip(subject.each_kernel, itertools.cycle(reversed(DTYPES))):
        yield case.but(output_dtype=dtype, ids="holes", tokens=6)


def _describe(tensor: Tensor) -> str:
    layout = "contiguous" if tensor.is_contiguous() else "strided"
    return f"{layout} {tensor.dtype} {list(tensor.shape)} on {tensor.device}"


@check("contract", _contract_cases)
def _contract(trial: Trial) -> None:
    """quantize_input treats each row alone, and run_moe returns what a compiler is told"""
    unit, batch = trial.layer.backend, trial.batch
    x = batch.x.to(trial.device)
    whole = unit.quantize_input(x.clone())
    for half in (slice(0, None, 2), slice(1, None, 2))[: len(x)]:
        part = unit.quantize_input(x[half].clone())
        for name, every, some in zip(("rows", "scales"), whole, part, strict=True):
            if every is None:
                continue
            what = f"quantize_input's {name}"
            require(every.ndim == 2 and len(every) == len(x), f"{what} are not [T, _]")
            is_same = some is not None and same_bits(every[half], some)
            require(is_same, f"{what} for a token depend on the other tokens")

    top_k = trial.case.top_k
    for k in [top_k] if unit.input_requirement.fixed_top_k else sorted({1, top_k}):
        first_k = Batch(batch.x, batch.ids[:, :k], batch.weights[:, :k])
        context = trial.context(unit, first_k)
        result = unit.run_moe(context)
        traced = unit.traced_output(x, context.output_dtype)
        real, promised = _describe(result), _describe(traced)
        require(real == promised, f"run_moe returned {real}, where a compiler is told {promised}")
        trial.verify(result, trial.expect(first_k), f"run_moe with {k} ids a token")


def _offset(tensor: Tensor) -> Tensor:
    """Contiguous, but misaligned: it starts one element into its storage."""
    return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)


def _spaced(tensor: Tensor) -> Tensor:
    return torch.stack((tensor, torch.zeros_like(tensor)), dim=-1)[..., 0]


def _far_apart(tensor: Tensor) -> Tensor:
    """The last index of the first axis starts 2^31 elements in. The gaps are never touched."""
    stride = -(-(2**31) // max(len(tensor) - 1, 1) // 64) * 64
    try:
        storage = tensor.new_empty(stride * len(tensor[1:]) + tensor[0].numel())
    except RuntimeError as error:
        raise Skipped(f"no room for 2^31 elements: {error}") from None
    return storage.as_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": torch.clone,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "spaced": _spaced,
    "offset": _offset,
}


def _input_cases(subject: Subject) -> Iterator[Case]:
    for case, variant in itertools.product(subject.first, _LAYOUTS):
        yield case.but(variant=variant, tokens=6)
    # The layer makes the other layouts contiguous. Only this one reaches the kernels as it is.
    yield from (case.but(variant="offset", tokens=6) for case in subject.each_kernel)


@check("inputs", _input_cases)
def _inputs(trial: Trial) -> None:
    """rule 5: any strides, alignment, leading shape and id type; ids out of range do no harm"""
    layout = _LAYOUTS[trial.case.variant]
    x, ids, weights = trial.batch.on(trial.device)
    result = trial.layer.forward_routed(layout(x), layout(ids), layout(weights))
    trial.verify(result, trial.expected)
    if trial.case.variant != "contiguous":
        return
    result = trial.layer.forward_routed(x[:, None], ids[:, None].long(), weights[:, None])
    require(result.shape == x[:, None].shape, "the result lacks the input's leading shape")
    trial.verify(result[:, 0], trial.expected, "with int64 ids and a leading shape")

    wild = trial.batch.ids.long()
    wild[0::2, 0], wild[1::2, -1] = trial.case.experts, -(2**32)
    batch = replace(trial.batch, ids=wild)
    if trial.device.type == "cpu":
        with must_raise((ValueError, IndexError), "an id out of range"):
            trial.run(batch)
    else:
        trial.verify(trial.run(batch), trial.expect(batch), "with ids out of range")


def _borrowed_cases(subject: Subject) -> Iterator[Case]:
    plain = [case for case in subject.accepted if case.format_label == "unquantized"]
    if not subject.unit.capabilities.supports_borrowed_weights:
        yield from subject.first
        return
    for case, variant in itertools.product(plain[:1] if subject.is_small else plain, _LAYOUTS):
        yield case.but(variant=variant, ids="holes", tokens=6)
        awkward = case.but(variant=variant, hidden=33, width=17, ids="repeated", tokens=6)
        activation = "relu2" if variant == "offset" else "swiglu_bias-clamp"
        yield subject.vary(awkward, bias=True, activation=activation)
    yield from subject.warmed(subject.biased(plain[:1], variant="contiguous"))
    if not subject.is_small:
        for case in plain[:1]:
            yield from (case.but(variant=variant, tokens=150) for variant in _LAYOUTS)
            yield case.but(variant="far_apart", ids="skewed")
            case = case.but(variant="contiguous", tokens=5)
            yield from (case.but(activation=name) for name in ACTIVATIONS)
            yield from (case.but(output_dtype=dtype) for dtype in DTYPES if dtype != case.dtype)


def _stacks(trial: Trial, experts: Experts) -> dict[str, Tensor]:
    every = [experts.read(expert) for expert in range(trial.case.experts)]
    return {key: torch.stack([one[key] for one in every]).to(trial.device) for key in every[0]}


@check("borrowed", _borrowed_cases)
def _borrowed(trial: Trial) -> None:
    """run_borrowed reads views with any strides, and keeps no copy"""
    case, problem = trial.case, replace(trial.problem, borrowed_weights=True)
    if not (verdict := trial.subject.verdict(problem)):
        raise declined(verdict.reason, verdict.detail)
    first, second = (experts_for(problem, case.seed + i, case.magnitude, "varied") for i in (0, 1))
    stacks = _stacks(trial, first)
    if case.variant == "far_apart":
        stacks["w2.weight"] = _far_apart(stacks["w2.weight"])
    else:
        stacks = {key: _LAYOUTS[case.variant](stack) for key, stack in stacks.items()}
    weights = MoEBorrowedWeights(
        w1=stacks["w1.weight"],
        w3=stacks.get("w3.weight"),
        w2=stacks["w2.weight"],
        b1=stacks.get("w1.bias"),
        b3=stacks.get("w3.bias"),
        b2=stacks.get("w2.bias"),
    )
    run = trial.subject.unit.run_borrowed
    context = trial.context(None, trial.batch)
    result = run(problem, weights, context)
    require(same_bits(context.x, trial.batch.x), "it wrote to its input x")
    trial.verify(result, trial.expect(trial.batch, first))
    trial.warm_up(lambda: run(problem, weights, context))
    for key, stack in _stacks(trial, first).items():
        require(same_bits(stacks[key], stack), f"it wrote to the borrowed {key}")
    for key, stack in _stacks(trial, second).items():
        stacks[key].data.copy_(stack)
    result = run(problem, weights, trial.context(None, trial.batch))
    trial.verify(result, trial.expect(trial.batch, second), "after the weights changed in place")


def _tuning_cases(subject: Subject) -> Iterator[Case]:
    for base in subject.biased(subject.each_kernel):
        for choice in subject.unit.tuning_choices(base.problem, subject.deployment(base.problem)):
            # A comma would end the field when the case is replayed.
            case = base.but(variant=choice.replace(",", ";"))
            yield case.but(ids="holes", tokens=7)
            if base.format == subject.first[0].format and not subject.is_small:
                yield case.but(ids="edges", tokens=457)


@check("tuning", _tuning_cases)
def _tuning(trial: Trial) -> None:
    """each of tuning_choices is right at any token count"""
    setup = trial.layer.backend.setup
    choices = trial.subject.unit.tuning_choices(setup.problem, setup.deployment)
    matching = [choice for choice in choices if choice.replace(",", ";") == trial.case.variant]
    if not matching:
        raise Refused(f"{trial.case.variant!r} is not among its choices here")
    _verify_with(trial, replace(setup, tuning=((trial.case.tokens, matching[0]),)))


def _verify_with(trial: Trial, setup: MoEUnitSetup) -> None:
    unit = build_unit(trial.subject.unit, setup)
    load_slots(unit, trial.experts.read)
    trial.verify(unit.run_moe(trial.context(unit, trial.batch)), trial.expected)


def _share_cases(subject: Subject) -> Iterator[Case]:
    for case, variant in itertools.product(subject.each_kernel, ("ep", "tp")):
        yield subject.vary(case, bias=True).but(variant=variant, ids="holes", tokens=6)


@check("share", _share_cases)
def _share(trial: Trial) -> None:
    """a unit takes its sizes from deployment, which is one rank's share of problem"""
    _verify_with(trial, as_second_rank(trial))


def as_second_rank(trial: Trial) -> MoEUnitSetup:
    """Rank 1 of 2 in a layer twice the size. That takes one process, on any device."""
    if trial.subject.unit.scheduler_kind is MoESchedulerKind.FUSED_COMM:
        raise Skipped("a unit that does its own exchange needs the other ranks")
    case, setup = trial.case, trial.layer.backend.setup
    ep, tp = (1, 2) if case.variant == "tp" else (2, 1)
    experts = ep * case.experts
    problem = replace(setup.problem, num_experts=experts, intermediate_size=tp * case.width)
    deployment = replace(setup.deployment, ep_size=ep, tp_size=tp)
    verdict = judge(trial.subject.unit, problem, deployment)
    if not verdict:
        raise declined(verdict.reason, verdict.detail)
    binding = replace(
        setup.binding,
        num_experts=experts,
        num_slots=experts,
        slot_start=experts - case.experts,
        slot_end=experts,
    )
    setup = replace(setup, problem=problem, deployment=deployment, binding=binding)
    return replace(setup, activation_format=verdict.activation_format)


CHECKS = (_contract, _inputs, _borrowed, _share, _tuning)
