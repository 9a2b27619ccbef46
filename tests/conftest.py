import pytest
import torch.distributed as dist

from moe_contracts.unit import UNIT_REGISTRY
from moe_core.comm.buffers import buffers_of
from moe_core.resolution import all_units
from moe_core.testing.ranks import RankPool


def afresh(fn, *args):
    """Without an earlier test's shared memory, through which all messages would go."""
    buffers_of(dist.group.WORLD).clear()
    return fn(*args)


class SharedPool(RankPool):
    def run(self, fn, *args, **options):
        return super().run(afresh, fn, *args, **options)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n).run(fn, *args)`: pools of gloo processes that all tests share."""
    pools = {}
    yield lambda size: pools.setdefault(size, SharedPool(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(autouse=True)
def forget_local_units():
    """A unit defined inside a test function ends with the test."""
    before = set(all_units(include_abstract=True))
    yield
    for unit in set(UNIT_REGISTRY.ranked(include_abstract=True)) - before:
        if "<locals>" in unit.__qualname__:
            UNIT_REGISTRY.remove(unit)
