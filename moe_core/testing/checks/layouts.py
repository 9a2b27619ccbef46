"""The whole layer around a unit: ranks, strategies, chunks, load balancing and compilation."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_core.config import MoeLoadBalancerConfig
from moe_core.eplb import MoeLoadBalancer
from moe_core.layer import ConfigurableMoE

from ..case import Case
from ..catalog import FORMATS
from ..distributed import mapping_for, on_each_rank
from ..fuzz import draw_together, strategy_names
from ..inputs import make_logits
from ..subject import Subject
from ..trial import Check, Skipped, Trial, require
from .routing import routed_expectation

# With this variant the layer returns partial sums, and the caller adds them up.
_PARTIAL = "partial"


def layouts_of(ranks: int, strategies: list[str]) -> Iterator[dict[str, Any]]:
    for tp in (tp for tp in range(1, ranks + 1) if ranks % tp == 0):
        layout = {"ranks": ranks, "tp": tp}
        yield layout
        yield layout | {"variant": _PARTIAL}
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


def _splits(case: Case, rng: random.Random) -> Iterator[list[int]]:
    """Each rank's tokens in three calls: uneven, then with one rank idle, then with all idle."""
    for busy in (case.ranks, case.ranks - 1):
        cuts = sorted(rng.randint(0, case.tokens) for _ in range(busy - 1))
        counts = [end - start for start, end in itertools.pairwise([0, *cuts, case.tokens])]
        if busy < case.ranks:
            counts.insert(rng.randrange(case.ranks), 0)
        yield counts
    yield [0] * case.ranks


def _routed(layer: ConfigurableMoE, *inputs: Tensor, **options: Any) -> Tensor:
    return layer.forward_routed(*inputs, **options)


def _from_logits(layer: ConfigurableMoE, *inputs: Tensor, **options: Any) -> Tensor:
    return layer.forward(*inputs, **options)


@contextlib.contextmanager
def _rebalancing(layer: ConfigurableMoE, rng: random.Random) -> Iterator[Callable[[], None]]:
    """Gives a function that moves the experts to other slots, if the layer is balanced."""
    if layer.model_config.moe_load_balancer is None:
        yield lambda: None
        return

    def move() -> None:
        size, placement = layer.backend.setup.deployment.num_local_slots, layer.placement
        ranks = [rng.sample(placement[i : i + size], size) for i in range(0, len(placement), size)]
        balancer.apply_placement({layer.layer_idx: list(itertools.chain(*ranks[1:], ranks[0]))})

    with MoeLoadBalancer(layer) as balancer:
        yield move


def whole_layer(trial: Trial) -> None:
    case, mapping, rng = trial.case, mapping_for(trial.case), random.Random(str(trial.case))
    ep_size = mapping.moe_ep_size
    slots = ep_size * min(case.experts // ep_size + 1, case.experts)
    layer = trial.build(
        mapping=mapping,
        reduce_results=case.variant != _PARTIAL,
        moe_load_balancer=MoeLoadBalancerConfig(slots) if case.eplb else None,
    )
    experts = trial.load(layer)

    batch, decided, forward = trial.batch, list(range(case.tokens)), _routed
    inputs: tuple[Tensor, ...] = batch.on(trial.device)
    if case.routing:
        logits = make_logits(case)
        batch, decided = routed_expectation(trial, logits)
        inputs, forward = (inputs[0], logits.to(trial.device)), _from_logits
    if case.compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True)

    results = []
    splits = _splits(case, rng) if case.dp else ([case.tokens], [case.tokens], [0])
    with _rebalancing(layer, rng) as move:
        for call, counts in enumerate(list(splits)):
            rank = mapping.rank if case.dp else 0
            rows = range(start := sum(counts[:rank]), start + counts[rank])
            own = [tensor[rows.start : rows.stop] for tensor in inputs]
            if case.dp_padding:
                own = [_padded(tensor, max(counts)) for tensor in own]
            result = forward(
                layer,
                *own,
                all_rank_num_tokens=counts if case.dp_padding or call != 1 else None,
                use_dp_padding=case.dp_padding,
                output_dtype=trial.output_dtype,
            )
            if case.variant == _PARTIAL and case.ranks > 1 and not case.dp and len(rows):
                dist.all_reduce(result)
            results.append((counts, rows, result))
            move()

    expected = trial.expect(batch, experts)
    for counts, rows, result in results:
        require(len(result) == len(rows), f"{len(result)} rows came back for {len(rows)}")
        judged = [row for row in rows if row in decided]
        own_rows = [row - rows.start for row in judged]
        trial.verify(result[own_rows], expected[judged], f"with token counts {counts}")


def _ranks(trial: Trial) -> None:
    if trial.case.ranks == 1:
        raise Skipped("it needs --ranks 2 or more")
    on_each_rank(trial, whole_layer)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    filler = torch.nan if tensor.is_floating_point() else 0
    return F.pad(tensor, (0, 0, 0, rows - len(tensor)), value=filler)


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
