"""The layer-wise benchmark, autotuning, and the recording and replay of routing."""

from .report import BenchReport
from .settings import BenchSettings
from .sweep import run_benchmark
from .trace import RoutingTrace, record_routing, replay_routing
from .tuning import tune

__all__ = [
    "BenchReport",
    "BenchSettings",
    "RoutingTrace",
    "record_routing",
    "replay_routing",
    "run_benchmark",
    "tune",
]
