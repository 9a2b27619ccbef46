"""Ranks on which a double stands in for a strategy's provider."""

import contextlib
import functools
from importlib import import_module

from moe_contracts import MoEEnvironment
from moe_core.testing import check_strategy
from moe_core.testing.ranks import RankPool

TRANSPORTS = {"DEEPEP": "deep_ep", "NVLINK_ONE_SIDED": "flashinfer_alltoall"}
HOPPER = MoEEnvironment(device_type="cuda", sm=90)

_for_life = contextlib.ExitStack()


@functools.cache
def calls_to_double(strategy, sm):
    """It stays installed, since the group keeps its buffers from one task to the next."""
    double = import_module(f"tests.providers.doubles.{TRANSPORTS[strategy]}")
    return _for_life.enter_context(double.installed(sm=sm))


def _with_double(strategy, sm, fn, *args):
    calls_to_double(strategy, sm).clear()
    return fn(*args)


class RanksWithDouble(RankPool):
    def __init__(self, size, strategy, sm=HOPPER.sm):
        super().__init__(size)
        self.double = strategy, sm

    def run(self, fn, *args, **options):
        return super().run(_with_double, *self.double, fn, *args, **options)


def check_with_double(strategy, ranks, sm=HOPPER.sm):
    with RanksWithDouble(ranks, strategy, sm) as pool:
        environment = MoEEnvironment(device_type="cuda", sm=sm)
        return check_strategy(strategy, ranks=pool, environment=environment)
