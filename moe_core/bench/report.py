"""The results of a run, as data."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .limit import Limit

_FORMAT = "moe-core bench"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Phase:
    ms: float
    bytes: float  # sent by one rank


@dataclass(frozen=True, kw_only=True)
class Projection:
    """A job that was not run: its busiest rank's measured compute, plus counted bytes on a link."""

    ranks: int
    eplb: bool
    slots: int
    balance: float  # mean over highest rank load
    dispatch_bytes: float  # through the busiest link
    combine_bytes: float
    ms: float | None = None  # these need a link speed
    tokens_per_s: float | None = None  # of all ranks together


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """One candidate on one case. Times are per call of one layer; rates are per rank."""

    candidate: str
    is_peer: bool
    format: str
    tokens: int
    batch_size: int
    seq_len: int
    balance_ratio: float | None
    ms: float  # the median of `samples_ms`
    spread_ms: float  # half their interquartile range
    samples_ms: tuple[float, ...]
    tokens_per_s: float  # of all ranks together
    tflops: float
    gbps: float
    limit_ms: float
    share_of_limit: float
    peak_memory_bytes: int | None
    error: float
    phases: dict[str, Phase]
    ratios: dict[str, float]  # each peer's time over this one
    projection: Projection | None = None


@dataclass(frozen=True, kw_only=True)
class CacheRow:
    """One replay under `expert_memory`, from an empty cache, in calls of `tokens` tokens."""

    candidate: str
    format: str
    tokens: int
    slots: int  # of each layer
    hit_rate: float
    bytes_read: int
    ms: float  # the mean, per call of one layer
    gbps: float  # read, over the time of all calls


@dataclass(kw_only=True)
class BenchReport:
    settings: dict[str, Any]
    conditions: dict[str, str]
    limit: Limit
    rows: list[BenchRow] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what did not run, and why
    failed: dict[str, str] = field(default_factory=dict)  # what gave a wrong output, and how
    complete: bool = False
    cache_rows: list[CacheRow] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "version": _VERSION} | asdict(self)


def is_grid(report: BenchReport) -> bool:
    """Whether cases differ in both batch size and length, so that tokens alone do not name one."""
    shapes = [(row.batch_size, row.seq_len) for row in report.rows]
    return bool(shapes) and all(len(set(axis)) > 1 for axis in zip(*shapes, strict=True))
