"""Cutting experts along their width, for MoE tensor parallelism."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moe_contracts import MoEProblem


def width_span(problem: MoEProblem, tp_size: int, tp_rank: int) -> range:
    """This rank's part of the expert width, split in whole quantization blocks.

    A width of 384 in blocks of 128 gives two ranks range(0, 256) and range(256, 384).
    """
    width, step = problem.intermediate_size, problem.weight_format.shard_multiple
    blocks = -(-width // step)
    if blocks < tp_size:
        raise ValueError(
            f"an expert width of {width} is {blocks} {problem.weight_format.name} block(s) of "
            f"{step}, too few for moe_tp_size={tp_size}; valid sizes are 1 to {blocks}"
        )
    each, extra = divmod(blocks, tp_size)
    first = tp_rank * each + min(tp_rank, extra)
    return range(first * step, min((first + each + (tp_rank < extra)) * step, width))


def shard_expert(
    problem: MoEProblem, whole: Mapping[str, Tensor], span: range
) -> dict[str, Tensor]:
    """Views of one expert's canonical tensors."""
    shard = {
        f"{name}.{suffix}": tensor.shard(whole[f"{name}.{suffix}"], span, along_k=name == "w2")
        for name in problem.projections(problem.intermediate_size)
        for suffix, tensor in problem.canonical_tensors(name).items()
    }
    if problem.bias and span.start > 0:  # the shards' outputs are summed, and it must count once
        shard["w2.bias"] = torch.zeros_like(shard["w2.bias"])
    return shard
