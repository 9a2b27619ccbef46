"""The layer-wise benchmark, autotuning, and the recording and replay of routing."""

from .report import BenchReport, BenchRow
from .settings import BenchSettings
from .sweep import run_benchmark
from .trace import RoutingTrace, record_routing, replay_routing
from .tuning import TuningReport, tune

__all__ = [
    "BenchReport",
    "BenchRow",
    "BenchSettings",
    "RoutingTrace",
    "TuningReport",
    "record_routing",
    "replay_routing",
    "run_benchmark",
    "tune",
]
