"""Rules 4 and 6: nothing reaches an output except its own row and its own experts."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from ..case import Case
from ..guards import GuardedAllocations, unwritten_memory_is_nan
from ..inputs import Batch, make_batch
from ..subject import Subject
from ..trial import Refused, Skipped, Trial, check, require, same_bits


def _few_and_many(subject: Subject, ids: str = "distinct") -> Iterator[Case]:
    """Each kernel on a few tokens, and the first on enough to leave its decode path."""
    yield from subject.biased(subject.each_kernel, ids=ids, tokens=9)
    if not subject.is_small:
        yield from (case.but(ids=ids, tokens=150) for case in subject.first)


@check("bad_rows", _few_and_many)
def _bad_rows(trial: Trial) -> None:
    """rule 4: a NaN or an infinity spoils its own row alone"""
    x, ids, weights = trial.batch.on(torch.device("cpu"))
    x[0::8] = torch.nan
    x[2::8, -1] = torch.inf
    weights[4::8] = torch.nan
    x[6::8] = torch.finfo(x.dtype).max
    result = trial.run(Batch(x, ids, weights))
    trial.verify(result[1::2], trial.expect(trial.batch[1::2]), "the odd rows, between bad ones")


def _unused_cases(subject: Subject) -> Iterator[Case]:
    for case in _few_and_many(subject, "idle"):
        yield case.but(variant="nan")
        if case.format == "unquantized":
            yield case.but(variant="huge")


def _poison(key: str, tensor: Tensor, variant: str) -> Tensor:
    if key.endswith("weight_scale") and tensor.dtype == torch.uint8:
        return torch.full_like(tensor, 255)  # E8M0's NaN
    if not tensor.is_floating_point() or key.endswith("input_scale"):
        return tensor
    value = torch.finfo(tensor.dtype).max if variant == "huge" else torch.nan
    return torch.full(tensor.shape, value).to(tensor.dtype)


@check("unused_experts", _unused_cases)
def _unused_experts(trial: Trial) -> None:
    """rule 4: an expert never reaches a token that did not choose it"""
    trial.reload(lambda expert, key, t: t if expert % 2 else _poison(key, t, trial.case.variant))
    trial.verify(trial.run(trial.batch), trial.expected, "with the even experts spoilt and idle")

    x, ids, weights = trial.batch.on(torch.device("cpu"))
    ids[:1, 0], weights[:1, 0] = 0, 1.0
    result = trial.run(Batch(x, ids, weights))
    trial.verify(result[1:], trial.expected[1:], "the other rows, when row 0 uses a spoilt expert")


@check("scratch", lambda subject: _few_and_many(subject, "holes"))
def _scratch(trial: Trial) -> None:
    """rule 4: scratch memory never reaches the output, and nothing is written out of bounds"""
    with unwritten_memory_is_nan():
        layer = trial.layer
        # Whatever the unit keeps between calls is full of NaN after this.
        larger = make_batch(trial.case.but(ids="distinct", tokens=trial.case.tokens + 3))
        trial.run(replace(larger, x=torch.full_like(larger.x, torch.nan)))
        result = trial.run(trial.batch)
    trial.verify(result, trial.expected, "with NaN in all scratch memory")

    guards = GuardedAllocations()
    inputs = [guards.copy(tensor) for tensor in trial.batch.on(trial.device)]
    with guards:
        result = layer.forward_routed(*inputs, output_dtype=trial.output_dtype)
    require(not (shape := guards.overrun()), f"it wrote outside a tensor of shape {shape}")
    trial.verify(result, trial.expected, "with NaN in and around each tensor")


@check("aliasing", _few_and_many)
def _aliasing(trial: Trial) -> None:
    """rule 6: inputs are never written to, and a later call never changes an output"""
    batch, layer = trial.batch, trial.layer
    stored = {name: tensor.clone() for name, tensor in layer.backend.weights.items()}
    inputs = batch.on(trial.device)
    first = layer.forward_routed(*inputs)
    for (name, before), after in zip(vars(batch).items(), inputs, strict=True):
        require(same_bits(before, after), f"it wrote to its input {name}")
    for name, before in stored.items():
        require(same_bits(before, layer.backend.weights[name]), f"it wrote to its weight {name}")
    kept = first.clone()
    trial.run(make_batch(trial.case.but(seed=trial.case.seed + 1)))
    require(same_bits(first, kept), "a later call changed an earlier result")


@check("determinism", _few_and_many)
def _determinism(trial: Trial) -> None:
    """rule 6: the same call gives the same bits"""
    if trial.subject.unit.capabilities.nondeterministic:
        raise Refused("it declares that it is nondeterministic")
    first = trial.run(trial.batch).clone()
    trial.run(make_batch(trial.case.but(seed=trial.case.seed + 1, tokens=trial.case.tokens + 5)))
    require(same_bits(first, trial.run(trial.batch)), "the same call gave other bits")
    twin = trial.build()
    trial.load(twin)
    require(same_bits(first, trial.run(trial.batch, twin)), "an equal layer gave other bits")
    twin.register_phase_hook(lambda *_: None)  # which keeps a call off the fast path
    require(same_bits(first, trial.run(trial.batch, twin)), "the whole pipeline gave other bits")


@check("threads", lambda subject: subject.first)
def _threads(trial: Trial) -> None:
    """rule 6: two threads may call one layer"""
    if trial.subject.is_interpreted:
        raise Skipped("Triton's interpreter serves one thread at a time")
    case = trial.case
    batches = [
        make_batch(case.but(seed=case.seed + i, tokens=case.tokens + i % 2)) for i in range(4)
    ]
    expected = [trial.expect(batch) for batch in batches]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda batch: trial.run(batch).clone(), batches * 16))
    for result, right in zip(results, itertools.cycle(expected)):
        trial.verify(result, right, "with two threads calling")


@check("batch_invariance", _few_and_many)
def _batch_invariance(trial: Trial) -> None:
    """batch_invariant: a token's bits do not depend on the other tokens"""
    if not trial.subject.unit.capabilities.batch_invariant:
        raise Refused("it does not declare batch_invariant")
    whole = trial.run(trial.batch).clone()
    for rows in (slice(0, 1), slice(-1, None), slice(1, 4), slice(None, None, 2)):
        part = trial.run(trial.batch[rows])
        require(same_bits(part, whole[rows]), f"{len(part)} tokens gave other bits on their own")


CHECKS = (
    _bad_rows,
    _unused_experts,
    _scratch,
    _aliasing,
    _determinism,
    _threads,
    _batch_invariance,
)
