"""`expert_memory`: a routing is replayed in order, on layers that hold only some experts."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..config.memory import budget_bytes
from ..store.cache import CacheStats
from .machine import now
from .plan import Case, Group, Plan
from .report import CacheRow
from .timing import WrongOutputError
from .weights import ExpertWeights

_SYNTHETIC_TOKENS = 512


def replay(
    plan: Plan, group: Group, weights: ExpertWeights, amount: int | str
) -> Iterator[CacheRow]:
    """`amount` is for all of the model's layers, and those that are timed get their part."""
    share = budget_bytes(amount, plan.device) // plan.model.num_layers
    for recipe in group.recipes:
        limited = replace(recipe, config=replace(recipe.config, expert_memory=share))
        for case in plan.cases:
            seconds, calls, stats = 0.0, 0, CacheStats()
            for index in group.layers:  # one at a time, so that the check's own fits in memory
                cached, whole = (each.build(weights, [index]) for each in (limited, recipe))
                moe = cached.layers[index]
                for number, inputs in enumerate(_calls(plan, case, index)):
                    start = now(plan.device)
                    y = moe.forward_routed(*inputs).float()
                    seconds, calls = seconds + now(plan.device) - start, calls + 1
                    if number.bit_count() == 1:  # a few, from early to late
                        expected = whole.layers[index].forward_routed(*inputs).float()
                        if not (y - expected).norm() <= cached.tolerance * expected.norm():
                            raise WrongOutputError("it differs from a layer that has all experts")
                stats += moe.cache_stats or CacheStats()
            yield CacheRow(
                candidate=cached.name,
                format=cached.format_label,
                tokens=case.tokens,
                slots=moe.backend.setup.deployment.num_local_slots,
                hit_rate=stats.hit_rate,
                bytes_read=stats.bytes_read,
                ms=1e3 * seconds / calls,
                gbps=stats.bytes_read / seconds / 1e9,
            )


def _calls(plan: Plan, case: Case, layer: int) -> Iterator[list[torch.Tensor]]:
    problem, trace = plan.model.weights.problem, plan.routing.trace
    if trace is None or plan.routing.method != "NotModified":
        tokens = max(_SYNTHETIC_TOKENS, case.tokens)
        ids, weights = plan.draw(replace(case, batch_size=1, seq_len=tokens), layer, 0, 1, 1)
    else:
        ids, weights = trace.layers[layer].ids, trace.layers[layer].weights
    generator = torch.Generator().manual_seed(layer)
    for routing in zip(ids.split(case.tokens), weights.split(case.tokens), strict=True):
        x = torch.randn(len(routing[0]), problem.hidden_size, generator=generator)
        yield [tensor.to(plan.device) for tensor in (x.to(problem.dtype), *routing)]
