"""Awkward sizes, and large ones."""

import itertools
from collections.abc import Iterator

from ..case import Case
from ..catalog import FORMATS
from ..inputs import EDGE_COUNTS, make_batch
from ..subject import Subject
from ..trial import Trial, check
from ..weights import experts_for
from .arithmetic import matches_oracle

# A long batch repeats this many rows, to spare the oracle. A prime, so a wrapped index shows.
_PERIOD = 61


def _shape_cases(subject: Subject) -> Iterator[Case]:
    for base in subject.first if subject.is_small else subject.each_format:
        multiple = FORMATS[base.format].input_multiple
        block = FORMATS[base.format].shard_multiple
        widths = [(33, 17), (block + 35, 2 * block + 3)]
        if base in subject.first:
            widths += [(1, 1)] if subject.is_small else [(1, 1), (1025, 512), (128, 704), (72, 40)]
        for sizes in widths:
            hidden, width = (-(-size // multiple) * multiple for size in sizes)
            yield subject.vary(base.but(hidden=hidden, width=width, tokens=6), bias=True)
    counts = [(1, 1), (7, 7)] if subject.is_small else [(1, 1), (7, 7), (67, 9), (300, 32)]
    for base, (experts, top_k) in itertools.product(subject.first, counts):
        yield base.but(experts=experts, top_k=top_k, tokens=5 if subject.is_small else 11)


@check("shapes", _shape_cases)
def _shapes(trial: Trial) -> None:
    """rule 2: each accepted H, I, E and K runs and is right"""
    matches_oracle(trial)


def _tile_cases(subject: Subject) -> Iterator[Case]:
    for base in subject.each_kernel:
        experts = len(EDGE_COUNTS) if base in subject.first and not subject.is_small else 8
        edges = subject.vary(base, experts=experts, top_k=1, bias=True)
        yield edges.but(ids="edges", tokens=sum(EDGE_COUNTS[: edges.experts]))
    for base in subject.first:
        yield base.but(tokens=0)
        yield base.but(ids="skewed", tokens=33 if subject.is_small else 300)


@check("tiles", _tile_cases)
def _tiles(trial: Trial) -> None:
    """rule 5: an expert may get any number of tokens, from none to all"""
    matches_oracle(trial)


def _capacity_cases(subject: Subject) -> Iterator[Case]:
    """The most rows that a call gets by default. T x K is over 2^16."""
    for case in () if subject.is_small else subject.first:
        tokens = subject.deployment(case.problem).max_num_tokens
        case = subject.vary(case, experts=16)
        yield subject.vary(case, top_k=min(9, case.experts)).but(tokens=tokens)


@check("capacity", _capacity_cases)
def _capacity(trial: Trial) -> None:
    """rule 5: a call may have as many rows as deployment.max_num_tokens"""
    few = make_batch(trial.case.but(tokens=_PERIOD))
    rows = [token % _PERIOD for token in range(trial.case.tokens)]
    trial.verify(trial.run(few[rows]), trial.expect(few)[rows])


def _offset_cases(subject: Subject) -> Iterator[Case]:
    """T x K x H, then E x 2I x H, is just over 2^31."""
    for case in subject.first if subject.size == "large" else ():
        rows = case.but(experts=8, top_k=8, hidden=8192, tokens=33_000, chunk=33_000)
        yield subject.vary(rows, width=16)
        yield case.but(experts=257, top_k=1, hidden=4096, width=1024, ids="skewed", tokens=4)


@check("offsets", _offset_cases)
def _offsets(trial: Trial) -> None:
    """rule 5: offsets beyond 32 bits are right"""
    case = trial.case
    experts = experts_for(trial.problem, case.seed, 1, "plain")
    layer, chosen = trial.build(), set(trial.batch.ids.unique().tolist())
    filler = experts.read(0)
    layer.load_experts(lambda expert: experts.read(expert) if expert in chosen else filler)
    result = trial.run(trial.batch, layer)
    for rows in (slice(0, 4), slice(-4, None)):
        trial.verify(result[rows], trial.expect(trial.batch[rows], experts))


CHECKS = (_shapes, _tiles, _capacity, _offsets)
