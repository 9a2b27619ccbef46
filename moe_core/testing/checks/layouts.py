"""The whole layer around a unit: every layout over ranks, and features in combination."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from ..case import Case
from ..catalog import FORMATS
from ..distributed import on_each_rank
from ..fuzz import draw_together, strategy_names
from ..subject import Subject
from ..trial import Check, Skipped, Trial
from ..whole_layer import PARTIAL, whole_layer


def layouts_of(ranks: int, strategies: list[str]) -> Iterator[dict[str, Any]]:
    for tp in (tp for tp in range(1, ranks + 1) if ranks % tp == 0):
        layout = {"ranks": ranks, "tp": tp}
        yield layout
        yield layout | {"variant": PARTIAL}
        for strategy in ("", *strategies):
            yield layout | {"dp": True, "strategy": strategy}
            yield layout | {"dp": True, "strategy": strategy, "dp_padding": True}
            if strategy:
                yield layout | {"strategy": strategy}
                yield layout | {"dp": True, "strategy": strategy, "fp8_combine": True}


def _rank_cases(subject: Subject) -> Iterator[Case]:
    """Every layout on the first format, and every format on one EP and one TP layout."""
    ranks = subject.ranks
    if ranks == 1 or not subject.accepted:
        yield from subject.first  # to be reported as skipped
        return
    pairs = list(itertools.product(subject.first, layouts_of(ranks, strategy_names())))
    for base in subject.each_kernel if subject.is_small else subject.each_format:
        pairs += [(base, {"ranks": ranks, "dp": True}), (base, {"ranks": ranks, "tp": ranks})]
    # Fewer experts than ranks leaves a rank with none.
    fewest = subject.first[0].but(experts=ranks - 1, top_k=1)
    pairs += [(fewest, {"ranks": ranks, "dp": True}), (fewest, {"ranks": ranks})]
    flavours: Iterator[dict[str, Any]] = itertools.cycle(
        (
            {"ids": "holes"},
            {"ids": "skewed", "chunk": 4},
            {"ids": "repeated", "chunk": 7},
            {"routing": "sigmoid-biased"},
            {"ids": "idle"},
        )
    )
    for (base, layout), flavour in zip(pairs, flavours, strict=False):
        case = subject.vary(base, bias=True).but(tokens=11, **layout, **flavour)
        # Shards are uneven where the unit allows it, and in any case none is empty.
        step = max(FORMATS[case.format].shard_multiple, base.width // 3)
        yield case.but(width=step * (case.tp + 1)) if case.tp > 1 else case


def _ranks(trial: Trial) -> None:
    if trial.case.ranks == 1:
        raise Skipped("it needs --ranks 2 or more")
    on_each_rank(trial, whole_layer)


def _together_cases(subject: Subject) -> Iterator[Case]:
    rng = random.Random(subject.seed)
    if subject.accepted:
        yield from (draw_together(subject, rng) for _ in range(2 if subject.is_small else 12))


CHECKS = (
    Check(
        "ranks",
        "every layout and strategy gives one rank's answer, with idle ranks and uneven shares",
        _rank_cases,
        _ranks,
    ),
    Check(
        "together",
        "features in any combination give the right answer, or are refused at construction",
        _together_cases,
        lambda trial: on_each_rank(trial, whole_layer),
    ),
)
