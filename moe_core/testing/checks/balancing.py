"""Load balancing around a unit: experts change slots and ranks, and the answer does not."""

import random
from collections.abc import Iterator

import torch

from moe_core.config import MoeLoadBalancerConfig
from moe_core.eplb import MoeLoadBalancer

from ..case import Case
from ..distributed import mapping_for, on_each_rank
from ..subject import Subject
from ..trial import Trial, check, require
from .graphs import captured

_MOVES = 3


def _cases(subject: Subject) -> Iterator[Case]:
    """Each format on one rank, where experts change slots, and on several."""
    bases = subject.each_kernel if subject.is_small else subject.each_format
    for case in subject.biased(bases, eplb=True):
        yield case
        if subject.ranks > 1:
            yield case.but(ranks=subject.ranks, dp=True)


def _another_placement(old: list[int], num_experts: int, rng: random.Random) -> list[int]:
    """A random placement that differs from `old`, with its replicas drawn again."""
    while True:
        new = [*range(num_experts), *rng.choices(range(num_experts), k=len(old) - num_experts)]
        rng.shuffle(new)
        if new != old or num_experts == 1:
            return new


def _move_experts(trial: Trial) -> None:
    case, mapping = trial.case, mapping_for(trial.case)
    rng = random.Random(case.seed)
    num_slots = mapping.moe_ep_size * (case.experts // mapping.moe_ep_size + 1)
    layer = trial.build(
        mapping=mapping, reduce_results=True, moe_load_balancer=MoeLoadBalancerConfig(num_slots)
    )
    experts = trial.load(layer)
    inputs = trial.batch.on(trial.device)

    def run() -> torch.Tensor:
        return layer.forward_routed(*inputs, output_dtype=trial.output_dtype)

    results = {"before any move": run()}
    graph = None
    if trial.device.type == "cuda" and not layer.backend.capabilities.syncs_host:
        with torch.cuda.device(trial.device):
            graph, replayed = captured(run)
    addresses = [tensor.data_ptr() for tensor in layer.backend.weights.values()]
    with MoeLoadBalancer(layer) as balancer:
        for move in range(1, _MOVES + 1):
            placement = _another_placement(layer.placement, case.experts, rng)
            balancer.apply_placement({layer.layer_idx: placement})
            results[f"after move {move}, to {placement}"] = run()
            if graph is not None:
                graph.replay()
                results[f"in a graph captured before move {move}"] = replayed.clone()

    expected = trial.expect(trial.batch, experts)
    for when, result in results.items():
        trial.verify(result, expected, when)
    moved = addresses != [tensor.data_ptr() for tensor in layer.backend.weights.values()]
    require(not moved, "the weights changed address, which breaks captured graphs")


@check("eplb", _cases)
def _eplb(trial: Trial) -> None:
    """all that depends on an expert moves with it, so the answer is the same after each move"""
    on_each_rank(trial, _move_experts)


CHECKS = (_eplb,)
