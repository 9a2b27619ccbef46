"""The cases of a sweep, and the batches that each is timed on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_contracts import MoEProblem

from ..config import Mapping
from .candidate import Batch
from .logits import with_logits
from .report import Projection
from .routing import RoutingSource
from .settings import BenchSettings, batch_shapes
from .weights import expert_bytes

_MOST_LAYERS = 24
_MOST_CALLS = 64
# Past this many tokens arithmetic sets the time, and no more calls are needed to empty the caches.
_MOST_TOKENS_IN_PASS = 1024


@dataclass(frozen=True, kw_only=True)
class Case:
    batch_size: int
    seq_len: int
    balance_ratio: float | None = None
    projection: Projection | None = None

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    def __str__(self) -> str:
        is_plain = 1 in (self.batch_size, self.seq_len)
        text = f"{self.tokens if is_plain else f'{self.batch_size} x {self.seq_len}'} tokens"
        if self.balance_ratio is not None:
            text += f", balance {self.balance_ratio:g}"
        if job := self.projection:
            text += f", 1 of {job.ranks} ranks, EPLB {'on' if job.eplb else 'off'}"
        return text


def list_cases(settings: BenchSettings) -> list[Case]:
    return [
        Case(batch_size=batch_size, seq_len=seq_len, balance_ratio=ratio)
        for batch_size, seq_len in batch_shapes(settings)
        for ratio in settings.balance_ratio or (None,)
    ]


def choose_layers(available: Sequence[int], layer_bytes: int, cache_flush: int) -> tuple[int, ...]:
    """Evenly spaced layers, enough of them that going round empties the caches."""
    wanted = min(math.ceil(3 * cache_flush / layer_bytes), len(available), _MOST_LAYERS)
    return tuple(available[(2 * i + 1) * len(available) // (2 * wanted)] for i in range(wanted))


def make_batches(
    case: Case,
    problem: MoEProblem,
    layers: Sequence[int],
    routing: RoutingSource,
    mapping: Mapping,
    device: torch.device,
    cache_flush: int,
) -> list[Batch]:
    """One pass: calls on each layer in turn. Every rank draws all tokens, and keeps its own."""
    own = mapping.rank if mapping.enable_attention_dp else 0
    rows = slice(own * case.tokens, (own + 1) * case.tokens)
    x = random_rows(case.tokens, problem, device, seed=own)
    batches: list[Batch] = []
    for call in range(_MOST_CALLS):
        layer = layers[call % len(layers)]
        ids, weights = routing.draw(
            layer,
            sequences=case.batch_size,
            seq_len=case.seq_len,
            seed=call,
            ratio=case.balance_ratio,
            token_ranks=mapping.dp_size,
            ep_size=mapping.moe_ep_size,
        )
        batch = Batch(
            layer=layer,
            x=x,
            ids=ids[rows].to(device, copy=True),
            weights=weights[rows].to(device, copy=True),
            pairs=ids.numel() / mapping.world_size,
            experts=len(ids.unique()) / mapping.world_size,
        )
        batches.append(with_logits(batch, routing.routing_method(layer), problem.num_experts, call))
        read = sum(batch.experts for batch in batches) * expert_bytes(problem)
        is_enough = read >= cache_flush and len(batches) >= len(layers)
        if is_enough or len(batches) * case.tokens >= _MOST_TOKENS_IN_PASS:
            break
    return batches


def random_rows(tokens: int, problem: MoEProblem, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed + 1)
    shape = (tokens, problem.hidden_size)
    return torch.randn(shape, generator=generator, device=device, dtype=problem.dtype)
