"""The process group and the buffer size of a unit that exchanges tokens itself."""

from functools import cache

import torch.distributed as dist
from torch.distributed import ProcessGroup

from moe_contracts import MoEUnitSetup


def max_tokens_per_rank(setup: MoEUnitSetup) -> int:
    """`max_num_tokens` is divided among the ranks, since all their tokens may go to one rank."""
    return max(setup.deployment.max_num_tokens // setup.deployment.ep_size, 1)


def exchange_group(setup: MoEUnitSetup) -> ProcessGroup:
    """Symmetric memory is allocated on a group, even for one rank."""
    if setup.group is not None:
        return setup.group
    if dist.group.WORLD is None:
        raise RuntimeError(
            "the MegaMoE backends need torch.distributed, even on one rank. Call "
            'init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)'
        )
    return _group_of_this_rank(dist.group.WORLD)


@cache
def _group_of_this_rank(world: ProcessGroup) -> ProcessGroup:
    if world.size() == 1:
        return world
    group: ProcessGroup = dist.new_group([world.rank()], use_local_synchronization=True)
    return group
