"""Rule 3: a unit's own `route`, and the layer from logits to output."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moe_contracts import MoEImplBase, RoutingSpec

from ..case import Case
from ..catalog import DTYPES, ROUTINGS
from ..inputs import Batch, make_logits, make_routing_spec
from ..routing_oracle import expected_routing
from ..subject import Subject
from ..tolerance import ROUTING_TOLERANCE
from ..trial import Refused, Trial, check, require, same_bits

_LOGITS = ("random", "fine", "tied", "negative", "huge", "nonfinite", "nan_bias")
_SIZES = ((8, 2, 5), (24, 6, 1), (384, 8, 9), (256, 2, 33), (8, 4, 257))  # E, K, T


def _route_cases(subject: Subject) -> Iterator[Case]:
    if subject.unit.route is MoEImplBase.route:
        yield from (case.but(routing="softmax") for case in subject.first)
        return
    pairs = [(r, v) for r in ROUTINGS for v in _LOGITS if v != "nan_bias" or "biased" in r]
    sizes = itertools.cycle(_SIZES[:3] if subject.is_small else _SIZES)
    for (routing, variant), base in zip(pairs, itertools.cycle(subject.each_dtype)):
        for experts, top_k, tokens in itertools.islice(sizes, 1 if subject.is_small else 2):
            tokens = max(tokens, 5) if variant == "nonfinite" else tokens
            shape = {"experts": experts, "top_k": top_k, "tokens": tokens}
            yield base.but(routing=routing, variant=variant, **shape)
    yield from (case.but(routing="sigmoid-biased") for case in subject.warmed(subject.first))


def _spec_and_logits(case: Case) -> tuple[RoutingSpec, Tensor]:
    spec, logits = make_routing_spec(case), make_logits(case).to(DTYPES[case.dtype])
    bias = spec.selection_bias
    if case.variant == "fine":  # only fp32 tells these apart
        logits = 2 + logits.float() / 256
    elif case.variant == "tied":
        logits = torch.zeros_like(logits)
        bias = None if bias is None else torch.full_like(bias, -2)
    elif case.variant == "negative":
        logits = logits - (100 if spec.scoring == "softmax" else 16)
    elif case.variant == "huge":
        logits = logits.sign() * torch.finfo(logits.dtype).max
        logits[::2] = -logits[::2].abs()
    elif case.variant == "nonfinite":
        logits[1::5], logits[2::5] = torch.nan, -torch.inf
        logits[3::5, -1], logits[4::5, 0] = torch.inf, torch.nan
    elif case.variant == "nan_bias" and bias is not None:
        bias[1] = torch.nan
    return replace(spec, selection_bias=bias), logits


@contextlib.contextmanager
def _other_values(*tensors: Tensor | None) -> Iterator[None]:
    """Negates the tensors for a while, through `.data`, which bumps no version counter."""
    originals = [(tensor.data, tensor.clone()) for tensor in tensors if tensor is not None]
    for tensor, _ in originals:
        tensor.neg_()
    yield
    for tensor, original in originals:
        tensor.copy_(original)


@check("route", _route_cases)
def _route(trial: Trial) -> None:
    """rule 3: routing is in fp32, ties go to the lower id, and every row gets K distinct ids"""
    case = trial.case
    spec, logits = _spec_and_logits(case)
    bias = None if spec.selection_bias is None else spec.selection_bias.to(trial.device, copy=True)
    given = logits.to(trial.device, copy=True)
    route = partial(trial.build().backend.route, replace(spec, selection_bias=bias), given)
    with _other_values(given, bias):
        trial.warm_up(route)
    if (routed := route()) is None:
        raise Refused("it leaves this routing to the layer")
    ids, weights = (tensor.cpu() for tensor in routed)
    require(same_bits(given, logits), "it wrote to the logits")
    if bias is not None and spec.selection_bias is not None:
        require(same_bits(bias, spec.selection_bias), "it wrote to the selection bias")
    require((ids.dtype, weights.dtype) == (torch.int32, torch.float32), "expected int32 and fp32")
    require(ids.shape == weights.shape == (case.tokens, case.top_k), "expected two of [T, K]")
    for row, chosen in enumerate(ids.tolist()):
        valid = set(chosen) & set(range(case.experts))
        require(
            len(valid) == case.top_k, f"row {row} has ids {chosen}, not K distinct ones in range"
        )

    finite = logits.isfinite().all(dim=1)
    require(weights[finite].isfinite().all(), "finite logits gave a weight that is not finite")
    if case.variant in ("huge", "nan_bias"):
        return
    expected = expected_routing(spec, logits[finite])
    for row in expected.decided:
        got, right = ids[finite][row].tolist(), expected.ids[row].tolist()
        require(got == right, f"finite row {row} has ids {got}, expected {right}")
        ours, theirs = weights[finite][row].double(), expected.weights[row]
        close = torch.allclose(ours, theirs, rtol=ROUTING_TOLERANCE, atol=1e-12)
        require(close, f"finite row {row} has weights {ours.tolist()}, expected {theirs.tolist()}")


def routed_expectation(trial: Trial, logits: Tensor) -> tuple[Batch, list[int]]:
    """The batch that the routing oracle makes of these logits, and the rows that it is sure of."""
    routing = expected_routing(make_routing_spec(trial.case), logits)
    return Batch(trial.batch.x, routing.ids, routing.weights), routing.decided


def _forward_cases(subject: Subject) -> Iterator[Case]:
    names = list(ROUTINGS)[1::3] if subject.is_small else ROUTINGS
    for routing, base in zip(names, itertools.cycle(subject.each_dtype)):
        yield base.but(routing=routing, experts=8, top_k=min(base.top_k, 4), tokens=7)


@check("forward", _forward_cases)
def _forward(trial: Trial) -> None:
    """rules 1 and 3: from logits to output, with the routed scale applied once"""
    logits = make_logits(trial.case)
    batch, decided = routed_expectation(trial, logits)
    expected = trial.expect(batch)
    logits[0] = torch.nan  # as a padding row has
    good = [row for row in decided if row]
    result = trial.layer(batch.x.to(trial.device, copy=True), logits.to(trial.device))
    trial.verify(result[good], expected[good])


CHECKS = (_route, _forward)
