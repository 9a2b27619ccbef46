"""Rules 1 and 2: the right numbers, for every format, activation and option."""

import itertools
from collections.abc import Iterator

import torch

from ..case import Case
from ..catalog import ACTIVATIONS, DTYPES
from ..inputs import Batch, make_logits
from ..subject import Subject
from ..trial import Broken, Trial, check, require
from ..weights import experts_for

_ROTATED = ("swiglu", "swiglu_bias-clamp", "relu2", "swiglu")


def matches_oracle(trial: Trial) -> None:
    trial.verify(trial.run(trial.batch), trial.expected)


def _value_cases(subject: Subject) -> Iterator[Case]:
    yield from (case for case, verdict in subject.searches if not verdict and subject.accepted)
    small = dict.fromkeys(subject.each_dtype + subject.each_format)
    for index, case in enumerate(small if subject.is_small else subject.accepted):
        options = {"activation": _ROTATED[index % 4], "bias": index % 2 == 1}
        yield subject.vary(case, **options).but(tokens=9 if subject.is_small else 19)


@check("values", _value_cases)
def _values(trial: Trial) -> None:
    """rule 1: each row is the weighted sum of its experts, in every format and dtype"""
    matches_oracle(trial)
    # Kernels commonly take another path for a few tokens.
    for count in (1,) if trial.subject.is_small else (1, 4):
        result = trial.run(trial.batch[:count])
        trial.verify(result, trial.expected[:count], f"with the first {count} tokens alone")


def _exact_cases(subject: Subject) -> Iterator[Case]:
    for case in subject.accepted:
        if case.format_label == "unquantized" and case.activation in ("swiglu", "geglu", "relu"):
            yield subject.vary(case, bias=True, experts=8, top_k=6)


@check("exact", _exact_cases)
def _exact(trial: Trial) -> None:
    """rule 1: the sum is in fp32, so values that need no rounding come out exactly"""
    case, dtype = trial.case, trial.problem.dtype
    experts = experts_for(trial.problem, case.seed, 1, "exact")
    layer = trial.build()
    layer.load_experts(experts.read)
    x = trial.batch.x.sign()
    x[:, 0] = 1
    # Each product is exact in bf16 and their sum only in fp32, which is then rounded once.
    weights = torch.exp2(-2.0 * (torch.arange(case.top_k) % 5)).expand(case.tokens, -1)
    batch = Batch(x, trial.batch.ids, weights)
    expected = torch.from_numpy(trial.expect(batch, experts).values).to(dtype)
    result = trial.run(batch, layer).cpu()
    for row, column in (result != expected).nonzero()[:1].tolist():
        got, right = result[row, column].item(), expected[row, column].item()
        raise Broken(f"y[{row}, {column}] is {got}, and must be exactly {right}")


def _activation_cases(subject: Subject) -> Iterator[Case]:
    for base, name in itertools.product(
        subject.first if subject.is_small else subject.each_dtype, ACTIVATIONS
    ):
        yield subject.vary(base.but(activation=name, tokens=5), bias=True)
        if not subject.is_small:
            yield base.but(activation=name, tokens=5, magnitude=4)
            # Far enough out that a naive exp overflows. Here the products would overflow fp16.
            if base.dtype != "fp16":
                yield base.but(activation=name, tokens=5, magnitude=64)
    # Each format may have a kernel of its own, with an epilogue of its own.
    for base in () if subject.is_small else subject.each_kernel:
        if base not in subject.each_dtype:
            variants = (base.but(activation=name, tokens=5) for name in ACTIVATIONS)
            yield from (case for case in variants if subject.verdict(case.problem))


@check("activations", _activation_cases)
def _activations(trial: Trial) -> None:
    """rule 2: each accepted activation is computed, with its constants and its clamp"""
    matches_oracle(trial)


def _id_cases(subject: Subject) -> Iterator[Case]:
    for base, ids in itertools.product(subject.each_kernel, ("repeated", "holes", "none")):
        yield subject.vary(base, bias=True).but(ids=ids, tokens=9)
    if not subject.is_small:
        for base, tokens in itertools.product(subject.first, (1, 70)):
            yield base.but(ids="repeated", tokens=tokens)


@check("ids", _id_cases)
def _ids(trial: Trial) -> None:
    """rule 5: ids may repeat, and -1 adds nothing whatever its weight"""
    matches_oracle(trial)


def _zero_cases(subject: Subject) -> Iterator[Case]:
    quantizing = {c.format_label: c for c in subject.each_format if c.activation_format}
    for case in (*subject.each_kernel, *quantizing.values()):
        yield case.but(tokens=5)
        if case.activation_format and "input_scale" in case.problem.canonical_tensors("w1"):
            yield case.but(tokens=9, variant="no_input_scale")


@check("zeros", _zero_cases)
def _zeros(trial: Trial) -> None:
    """rule 1: rows, blocks and routing weights may be zero, and an input_scale of 0 is absent"""
    # Zeros make a dynamic scale 0, and a checkpoint without a static scale loads it as 0.
    if trial.case.variant == "no_input_scale":
        trial.reload(lambda _, key, tensor: tensor * 0 if key.endswith("input_scale") else tensor)
        return matches_oracle(trial)
    x, ids, weights = trial.batch.on(torch.device("cpu"))
    x[:1], x[1:2, : trial.case.hidden // 2] = 0, 0
    weights[2:3], weights[3:4, 0] = 0, 0
    batch = Batch(x, ids, weights)
    trial.verify(trial.run(batch), trial.expect(batch), "with zeros in x and the routing weights")


def _option_cases(subject: Subject) -> Iterator[Case]:
    for base in subject.biased(subject.first if subject.is_small else subject.each_dtype, tokens=7):
        yield from (base.but(output_dtype=dtype) for dtype in DTYPES if dtype != base.dtype)
        yield base.but(chunk=3)
        yield base.but(top_k=1, weight_on_input=True)


@check("options", _option_cases)
def _options(trial: Trial) -> None:
    """rule 2: output_dtype, chunking and apply_router_weight_on_input are honoured"""
    matches_oracle(trial)


@check("unfinalized", lambda subject: subject.biased(subject.first, tokens=5))
def _unfinalized(trial: Trial) -> None:
    """rule 2: forward_unfinalized gives each expert's row before the weighted sum"""
    case, x = trial.case, trial.batch.x
    logits = make_logits(case).to(trial.device)
    rows, weights = trial.layer.forward_unfinalized(x.to(trial.device, copy=True), logits)
    ids, expected_weights = trial.layer.routing_method.apply(logits)
    require(rows.shape == (case.tokens, case.top_k, case.hidden), f"rows are {list(rows.shape)}")
    require(torch.allclose(weights, expected_weights), "the weights are not the routing method's")
    for k in range(case.top_k):
        alone = Batch(x, ids[:, k : k + 1].cpu(), torch.ones(case.tokens, 1))
        trial.verify(rows[:, k], trial.expect(alone), f"choice {k}")


CHECKS = (_values, _exact, _activations, _ids, _zeros, _options, _unfinalized)
