"""For functions that run on each rank of a pool."""

import torch.distributed as dist

from moe_core import Mapping
from tests.support.layers import E, H, randn

STRATEGIES = ["ALLGATHER", "ALLTOALL", "SHARED_MEMORY"]


def mapping(ep=None, dp=True):
    size = dist.get_world_size()
    return Mapping(
        size, dist.get_rank(), tp_size=size, moe_ep_size=ep or size, enable_attention_dp=dp
    )


def own_tokens(counts, experts=E):
    rank = dist.get_rank()
    return randn(counts[rank], H, seed=10 + rank), randn(counts[rank], experts, seed=20 + rank)
