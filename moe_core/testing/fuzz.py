"""Drawing cases at random, and shrinking one that fails."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from moe_contracts import MoESchedulerKind
from moe_core.resolution.discovery import all_strategies

from .case import Case
from .catalog import ACTIVATIONS, DTYPES, FORMATS, ID_PATTERNS, ROUTINGS
from .subject import Subject

# The checks that take any case, and what each has to fix in it.
FUZZED: dict[str, dict[str, Any]] = {
    "values": {},
    "contract": {"weight_on_input": False, "chunk": 0},
    "bad_rows": {},
    "unused_experts": {"ids": "idle", "variant": "nan"},
    "scratch": {},
    "aliasing": {},
    "determinism": {},
    "batch_invariance": {},
    "packing": {},
    "slots": {},
    "caches": {"warm_up": 20},
    "together": {},
}
_SIZES = ("tokens", "experts", "top_k", "hidden", "width")
_KEPT = ("variant", *_SIZES)


def draw_case(subject: Subject, rng: random.Random) -> Case:
    """A case near an accepted one. It may be refused, and then the refusal is what is tested."""
    case = rng.choice(subject.accepted)
    step = rng.choice((FORMATS[case.format].input_multiple, 16, 32, 64, 128))
    # A row's quantization noise is too uneven to judge when it has only a few terms.
    least, most = 32 if case.activation_format else 1, 72 if subject.is_small else 320
    step = max(step, FORMATS[case.format].input_multiple)
    hidden, width = (-(-rng.randint(least, most) // step) * step for _ in range(2))
    experts = rng.choice((1, 2, 3, 5, 8) if subject.is_small else (1, 2, 3, 5, 8, 8, 13, 16, 40))
    top_k = rng.randint(1, min(experts, 9))
    tokens = rng.choice((rng.randint(1, 4), rng.randint(5, 33), rng.randint(34, 200)))
    case = case.but(
        top_k=1,
        tokens=min(tokens, 17) if subject.is_small else tokens,
        ids=rng.choice([pattern for pattern in ID_PATTERNS if pattern != "none"]),
        magnitude=rng.choice((1, 1, 4)),
        output_dtype=rng.choice(("", "", *DTYPES)),
        chunk=rng.choice((0, 0, rng.randint(tokens // 4 + 1, tokens + 1))),
        seed=rng.randrange(10_000),
    )
    options = {"activation": rng.choice(list(ACTIVATIONS)), "bias": rng.random() < 0.5}
    case = subject.vary(case, experts=experts, hidden=hidden, width=width, **options)
    case = case.but(top_k=min(top_k, case.experts))
    return case.but(weight_on_input=case.top_k == 1 and rng.random() < 0.3)


def strategy_names() -> list[str]:
    """Only our own, since a unit is not to blame for a plug-in."""
    ours = (s for s in all_strategies() if s.__module__.startswith("moe_core."))
    return [s.name for s in ours if "cpu" in (s.device_types or {"cpu"})]


def _has_steady_slope(case: Case) -> bool:
    """Otherwise rounding gate and up changes the slope, and no gradient can be called right."""
    has_corners = "clamp" in case.activation or case.activation in ("relu", "swiglu_bias-gpt_oss")
    bends_sharply = has_corners or case.activation == "situ" or case.magnitude > 1
    is_rounded = bends_sharply if case.activation_format else has_corners and case.dtype != "fp32"
    return not is_rounded and min(case.hidden, case.width) >= 16


def draw_features(case: Case, rng: random.Random) -> Case:
    """`case` with some of the layer's features, on the same problem and layout."""
    case = case.but(
        eplb=rng.random() < 0.4,
        compiled=rng.random() < 0.1,
        backward=rng.random() < 0.5 and _has_steady_slope(case),
        adapters=rng.random() < 0.3,
        cached=rng.random() < 0.4,
    )
    if rng.random() < 0.6:
        with contextlib.suppress(ValueError):  # these experts form no groups
            case = case.but(routing=rng.choice(list(ROUTINGS)), ids="distinct")
    return case.but(block=True, output_dtype="") if case.routing and rng.random() < 0.4 else case


def draw_together(subject: Subject, rng: random.Random) -> Case:
    """As `draw_case`, with features, a layout and a strategy."""
    case = draw_case(subject, rng)
    case = draw_features(case.but(tokens=min(case.tokens, 48)), rng)
    if subject.ranks == 1:
        return case
    # A unit with fused communication refuses TP and strategies, so draw those only now and then.
    if subject.unit.scheduler_kind is MoESchedulerKind.FUSED_COMM and rng.random() < 0.8:
        dp = rng.random() < 0.6
        return case.but(ranks=subject.ranks, dp=dp, dp_padding=dp and rng.random() < 0.3)
    blocks = case.width // FORMATS[case.format].shard_multiple
    tp = rng.choice([n for n in range(1, subject.ranks + 1) if subject.ranks % n == 0])
    dp = rng.random() < 0.6
    return case.but(
        ranks=subject.ranks,
        tp=tp if tp <= blocks else 1,
        dp=dp,
        dp_padding=dp and rng.random() < 0.3,
        strategy=rng.choice(("", *strategy_names())),
        fp8_combine=case.hidden >= 32 and rng.random() < 0.15,
    )


def shrink(case: Case, fails: Callable[[Case], bool], attempts: int) -> Case:
    """The simplest case found that still fails."""
    tried = {case}
    while True:
        for simpler in _simpler(case):
            if len(tried) > attempts:
                return case
            if simpler not in tried:
                tried.add(simpler)
                if fails(simpler):
                    case = simpler
                    break
        else:
            return case


def _simpler(case: Case) -> Iterator[Case]:
    changes = [(field.name, field.default) for field in fields(case) if field.name not in _KEPT]
    for name in _SIZES:
        size = getattr(case, name)
        # A width stays wide enough for its row's error to be plain to see.
        least = 32 if name in ("hidden", "width") else 1
        changes += [(name, smaller) for smaller in (least, size // 2, 2) if least <= smaller < size]
    for name, value in changes:
        with contextlib.suppress(ValueError):  # the combination is no valid case
            yield case.but(**{name: value})
