"""What a strategy is tried on."""

import itertools
import random
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from ..case import Case
from ..catalog import DTYPES
from ..checks.layouts import layouts_of
from ..distributed import on_each_rank
from ..fuzz import draw_features
from ..subject import Subject
from ..trial import Check, Skipped, Trial, require, same_bits
from ..whole_layer import whole_layer
from .exchanges import QUANTIZED, Exchange, strategy_for

_PATTERNS = ("distinct", "holes", "skewed", "repeated", "idle", "none")


def _base(subject: Subject) -> Case:
    """Sizes that providers take. Each rank holds two slots."""
    if subject.strategy is None:
        raise ValueError("these checks are for a strategy")
    return Case(
        experts=2 * subject.ranks,
        hidden=512,
        width=16 * subject.ranks,
        tokens=7,
        chunk=16 * subject.ranks,
        ranks=subject.ranks,
        dp=True,
        strategy=subject.strategy.name,
        seed=subject.seed,
    )


def _value_cases(subject: Subject) -> Iterator[Case]:
    base = _base(subject)
    yield from (base.but(ids=ids) for ids in _PATTERNS)
    yield from (base.but(dtype=dtype, ids="holes") for dtype in DTYPES)
    yield from (base.but(variant=rows, ids="holes") for rows in QUANTIZED)
    yield from (base.but(dp_padding=True, ids=ids) for ids in ("holes", "skewed"))
    yield from (base.but(tp=tp) for tp in range(2, base.ranks + 1) if base.ranks % tp == 0)
    yield base.but(output_dtype="fp32")
    yield base.but(hidden=33, top_k=1)
    # As many rows as a rank may send, all for the last ranks.
    yield base.but(ids="skewed", tokens=600, chunk=600 * base.ranks)


def _counts(case: Case) -> list[list[int]]:
    """Each rank's rows in successive calls: the most, then fewer, with each rank idle in turn."""
    full = [case.tokens] * case.ranks
    if case.dp_padding:
        return [full, [1] * case.ranks, full]
    ranks = range(case.ranks)
    uneven = [[(rank - idle) % case.ranks % case.tokens for rank in ranks] for idle in ranks]
    return [full, *uneven, full]


def _values(trial: Trial) -> None:
    comm = strategy_for(trial)
    exchanges = [Exchange(comm, trial.case, *call) for call in enumerate(_counts(trial.case))]
    _finish([exchange.run() for exchange in exchanges])


def _overlap(trial: Trial) -> None:
    comm = strategy_for(trial)
    if not comm.supports_overlap:
        raise Skipped("it does not declare supports_overlap")
    exchanges = [Exchange(comm, trial.case, *call) for call in enumerate(_counts(trial.case))]
    exchanges[0].dispatch()
    for index, exchange in enumerate(exchanges):  # in the order of a layer's chunks
        exchange.await_rows()
        for following in exchanges[index + 1 : index + 2]:
            following.dispatch()
        exchange.compute()
        if index:
            exchanges[index - 1].await_sums()
        exchange.combine()
    exchanges[-1].await_sums()
    _finish(exchanges)


def _sharing(trial: Trial) -> None:
    case = trial.case
    cases = [case, case.but(seed=case.seed + 1), case.but(hidden=2 * case.hidden, top_k=2)]
    comms = [strategy_for(Trial(trial.subject, one)) for one in cases]
    done = []
    for call, counts in enumerate(_counts(case)):
        done += [Exchange(c, one, call, counts).run() for c, one in zip(comms, cases, strict=True)]
        if case.variant == "closed":
            comms[call % len(comms)].close()
        elif case.variant == "abandoned":
            (failed := Exchange(comms[0], case, call, counts)).dispatch()
            failed.await_rows()
    _finish(done)


def _finish(exchanges: list[Exchange]) -> None:
    """Only now: a later exchange may spoil an earlier result, and no rank may be left waiting."""
    for exchange in exchanges:
        exchange.verify()


def _messages(trial: Trial) -> None:
    comm, size = strategy_for(trial), trial.case.ranks
    rounds = [
        [bytes([0, rank, 32])[:length] * (1 + length * rank) for rank in range(size)]
        for length in (0, 1, 3, 200_000, 2)
    ]
    found = [comm.all_gather_bytes(texts[dist.get_rank()]) for texts in rounds]
    for heard, texts in zip(found, rounds, strict=True):
        lengths = [len(text) for text in texts]
        require(heard == texts, f"messages of {lengths} bytes did not arrive as they were sent")


def _all_reduce(trial: Trial) -> None:
    comm, case = strategy_for(trial), trial.case
    generator = torch.Generator().manual_seed(case.seed)
    shape, dtype = (case.ranks, case.tokens, case.hidden), DTYPES[case.dtype]
    whole = torch.randint(-7, 8, shape, generator=generator).to(dtype)  # whose sum is exact
    rounded = torch.randn(shape, generator=generator).to(dtype)
    exact, own = (terms[dist.get_rank()].clone() for terms in (whole, rounded))
    comm.all_reduce(exact)
    comm.all_reduce(own)
    everyones = [torch.empty_like(own) for _ in range(case.ranks)]
    dist.all_gather(everyones, own)
    require(torch.equal(exact, whole.sum(dim=0)), "a sum of small whole numbers is wrong")
    require(all(same_bits(own, other) for other in everyones), "the ranks' sums differ")


def _sum_cases(subject: Subject) -> Iterator[Case]:
    for dtype, tokens in itertools.product(("bf16", "fp32"), (1, 301)):
        yield _base(subject).but(dtype=dtype, tokens=tokens)


def _layer_cases(subject: Subject) -> Iterator[Case]:
    base = _base(subject).but(tokens=11, chunk=0, dp=False)
    flavours = (base.but(ids="holes"), base.but(ids="skewed", chunk=2 * base.ranks))
    for layout in layouts_of(base.ranks, [base.strategy]):
        if layout.get("strategy"):
            for flavour, eplb in itertools.product(flavours, (False, True)):
                yield flavour.but(**layout, eplb=eplb)
    yield base.but(dp=True, dtype="fp16")
    yield base.but(dp=True, experts=base.ranks + 1, routing="sigmoid-biased")
    rng = random.Random(subject.seed)
    for dp, dp_padding in [(False, False), (True, False), (True, True)] * 4:
        case = base.but(experts=4 * base.ranks, dp=dp, dp_padding=dp_padding)
        yield draw_features(case.but(chunk=rng.choice((0, 2 * base.ranks))), rng)


_RULES = (
    (
        "values",
        "a choice reaches its slot's rank once, bit for bit, and the sums come home",
        _value_cases,
        _values,
    ),
    (
        "overlap",
        "a dispatch may start before the previous one's combine has ended",
        lambda subject: [_base(subject).but(ids=ids) for ids in ("holes", "skewed")],
        _overlap,
    ),
    (
        "sharing",
        "layers that share a group keep their rows apart, and carry on after `close` or an error",
        lambda subject: [_base(subject).but(variant=v) for v in ("", "closed", "abandoned")],
        _sharing,
    ),
    ("messages", "each rank hears every rank's bytes", lambda s: [_base(s)], _messages),
    ("all_reduce", "every rank gets the sum, with the same bits", _sum_cases, _all_reduce),
    (
        "ranks",
        "every layout gives one rank's answer, with idle ranks, skew and the layer's features",
        _layer_cases,
        whole_layer,
    ),
)
CHECKS = {
    name: Check(name, rule, cases, partial(on_each_rank, run=run))
    for name, rule, cases, run in _RULES
}
