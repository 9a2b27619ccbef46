"""The second stage: the headline figures, then the tuning choices, then other shapes and peers."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from moe_core.bench import BenchSettings, plan, run_benchmark, tune
from moe_core.config.files import write_whole

from .kit import OURS, TRITON, provider_units
from .pool import Job, Outcome
from .results import Run, Stage
from .targets import (
    DECODE,
    DECODE_TO_PREFILL,
    FOUR_BIT,
    FP8,
    PREFILL,
    TRANSFORMERS,
    describe_choices,
    describe_target,
    targets,
)

_QWEN3, _SONIC = "qwen3-30b-a3b", "E=128,K=8,H=4096,I=1024"
# Peers have jobs of their own, so that their faults cost no other figure.
HEADLINE: dict[str, dict[str, Any]] = {
    "qwen3": {"model": _QWEN3, "tokens": DECODE_TO_PREFILL},
    "sonic-1024": {"model": _SONIC, "tokens": PREFILL},
    "qwen3-4bit": {"model": _QWEN3, "tokens": DECODE, "formats": FOUR_BIT},
    "sonic-1024-fp8": {"model": _SONIC, "tokens": PREFILL, "formats": FP8},
    "qwen3-transformers": {"model": _QWEN3, "tokens": DECODE_TO_PREFILL, "peers": TRANSFORMERS},
    "mixtral": {"model": "mixtral-8x7b", "tokens": DECODE_TO_PREFILL},
    "deepseek-v3-ep8": {"model": "deepseek-v3-ep8", "tokens": DECODE_TO_PREFILL},
}
TUNED: dict[str, dict[str, Any]] = {
    "qwen3": HEADLINE["qwen3"],
    "sonic-1024": HEADLINE["sonic-1024"],
    **{f"qwen3-{f}": HEADLINE["qwen3"] | {"formats": (f,)} for f in FOUR_BIT},
    "sonic-1024-fp8": HEADLINE["sonic-1024"] | {"formats": FP8[:1]},
    "sonic-1024-fp8-block": HEADLINE["sonic-1024"] | {"formats": FP8[1:]},
    "mixtral": HEADLINE["mixtral"],
    "deepseek-v3-ep8": HEADLINE["deepseek-v3-ep8"],
}
FURTHER: dict[str, dict[str, Any]] = {
    "qwen3-eager": {"model": _QWEN3, "tokens": DECODE, "cuda_graph": False},
    "sonic-2048": {"model": "E=64,K=4,H=4096,I=2048", "tokens": PREFILL},
    "sonic-512": {"model": "E=256,K=16,H=4096,I=512", "tokens": PREFILL},
    "sonic-256": {"model": "E=256,K=16,H=4096,I=256", "tokens": PREFILL},
}
COMPARED = ("qwen3", "sonic-1024", "mixtral", "deepseek-v3-ep8")
_OTHER_PEERS = (*TRANSFORMERS, "vllm", "flashinfer", "sonicmoe")

# No kernel is specialised on a size, so this shape compiles what the large ones will launch.
_WARM_UP = {"model": "E=8,K=2,H=256,I=256", "tokens": (1, 8, 1024), "layer_indices": (0,)}
_WARM_UP_SHARE = 0.25  # of the time, at most
_TINY = {"model": "E=2,K=1,H=32,I=32", "tokens": (1,), "layer_indices": (0,)}
_TINY_JOBS = ("qwen3-transformers", "tuning-qwen3")
_LIMIT = 120


def run_bench(**settings: Any) -> Outcome:
    report = run_benchmark(BenchSettings(**settings), on_progress=lambda _, step: print(step))
    needed = (TRITON, "grouped_mm")  # the targets rest on these
    missing = {name: why for name, why in report.skipped.items() if name.startswith(needed)}
    if faults := report.failed | missing:
        return Outcome("failed", str(faults))
    return Outcome("passed", f"skipped: {report.skipped}" if report.skipped else "")


def run_tuner(output: Path | None, **settings: Any) -> Outcome:
    """With an `output`, the trials go there, and the winners into tuning.json beside it."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(output.parent if output else scratch, "tuning.json")
        report = tune(BenchSettings(**settings), path, seconds=_LIMIT, on_progress=print)
    if output:
        write_whole(output, f"{json.dumps(report.to_dict(), indent=1)}\n".encode())
    if faults := report.failed | report.skipped:
        return Outcome("failed", str(faults))
    return Outcome("passed", value=report)


def with_one_call(run: Callable[[], Outcome]) -> Outcome:
    """A pass has enough calls to empty the caches, which for a tiny shape is dozens."""
    with mock.patch.object(plan, "flush_bytes", return_value=1):
        return run()


def benchmark_jobs(run: Run) -> Iterator[Job]:
    """In order of value: the last are dropped if time runs out."""

    def settings(own: dict[str, Any]) -> dict[str, Any]:
        common = {"device": run.device, "backends": TRITON, "cuda_graph": run.device == "cuda"}
        in_one_piece = {"moe_max_num_tokens": max(own["tokens"])}  # as the peers run it
        return common | in_one_piece | own | (_TINY if run.is_tiny else {})

    def bench(group: str, name: str, own: dict[str, Any]) -> Job:
        timing = {"run_times": 1} if run.is_tiny else {"max_seconds": 0.5}
        chosen = {"peers": (), "output": run.results / f"{name}.json"} | timing | settings(own)
        return Job(group, name, partial(run_bench, **chosen), _LIMIT)

    for name in ("unquantized", *FOUR_BIT, *FP8):
        chosen = settings(_WARM_UP | {"formats": (name,)})
        yield Job("warm-up", f"warm-up {name}", partial(run_tuner, None, **chosen))
    yield from (bench("headline figures", name, own) for name, own in HEADLINE.items())
    for name, own in TUNED.items():
        tuner = partial(run_tuner, run.results / f"tuning-{name}.json", **settings(own))
        yield Job("tuning choices", f"tuning-{name}", tuner, _LIMIT)
    yield from (bench("further shapes", name, own) for name, own in FURTHER.items())
    # The benchmark of one rank has no process group for a unit with fused communication.
    units = (*OURS[:2], *(unit for unit in provider_units() if not unit.startswith("MegaMoE")))
    for name in COMPARED:
        others = {"backends": units, "peers": _OTHER_PEERS}
        yield bench("other units and peers", f"{name}-others", HEADLINE[name] | others)


def run_benchmarks(run: Run, deadline: float) -> Stage:
    jobs = list(benchmark_jobs(run))
    for name in ("tuning", *(job.name for job in jobs)):
        (run.results / f"{name}.json").unlink(missing_ok=True)  # it must not pass for this run's
    if run.is_tiny:
        jobs = [replace(j, run=partial(with_one_call, j.run)) for j in jobs if j.name in _TINY_JOBS]
    stage = Stage(run, "benchmarks", jobs, lambda _: {"targets": list(targets(run.results))})

    # Compiling goes on all cores at once. Timing then has the GPU and the cores to itself.
    warm_ups, now = [job for job in jobs if job.group == "warm-up"], time.monotonic()
    stage.work(warm_ups, run.workers, now + _WARM_UP_SHARE * (deadline - now), "warm-up")
    for job in warm_ups:
        if stage.outcomes[job].status == "unfinished":  # the timed jobs compile the rest
            stage.outcomes[job] = Outcome("skipped")
    stage.work([job for job in jobs if job not in warm_ups], 1, deadline)

    for job, outcome in stage.outcomes.items():
        if job.group == "tuning choices" and outcome.status == "passed":
            print(job.name, *describe_choices(outcome.value), sep="\n  ")
    print(*map(describe_target, targets(run.results)), sep="\n")
    return stage
