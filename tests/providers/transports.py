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
def calls_to_double(strategy):
    """It stays installed, since the group keeps its buffers from one task to the next."""
    double = import_module(f"tests.providers.doubles.{TRANSPORTS[strategy]}")
    return _for_life.enter_context(double.installed(sm=HOPPER.sm))


def _with_double(strategy, fn, *args):
    calls_to_double(strategy).clear()
    return fn(*args)


class RanksWithDouble(RankPool):
    def __init__(self, size, strategy):
        super().__init__(size)
        self.strategy = strategy

    def run(self, fn, *args, **options):
        return super().run(_with_double, self.strategy, fn, *args, **options)


def check_with_double(strategy, ranks, **options):
    with RanksWithDouble(ranks, strategy) as pool:
        return check_strategy(strategy, ranks=pool, environment=HOPPER, **options)
