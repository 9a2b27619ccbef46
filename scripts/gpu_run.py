"""Everything that needs a GPU, in one command and under eight minutes: python scripts/gpu_run.py

First the conformance kit and the CUDA tests, in many processes at once, since most of their time
goes to compiling. Then the benchmark, one shape at a time. Each job has a process of its own, so a
kernel that faults or hangs loses only its job. Results are written after every job.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("", "backends", "contracts")]

import torch  # noqa: E402

from moe_core.bench import BenchSettings, run_benchmark  # noqa: E402
from moe_core.resolution import all_units, detect_environment  # noqa: E402
from moe_core.resolution.eligibility import missing_provider  # noqa: E402
from moe_core.testing import UnitReport, check_unit  # noqa: E402
from moe_core.testing.case import Case  # noqa: E402
from moe_core.testing.catalog import DTYPES, FORMATS, base_name  # noqa: E402
from moe_core.testing.checks import CHECKS  # noqa: E402
from moe_core.testing.hashing import source_hashes  # noqa: E402
from moe_core.testing.judge import Judge  # noqa: E402
from moe_core.testing.records import Record  # noqa: E402
from moe_core.testing.report import verdict as report_verdict  # noqa: E402
from moe_core.testing.runner import planned_cases, run_cases, units_named  # noqa: E402
from moe_core.testing.subject import Size, Subject  # noqa: E402

TRITON = "TritonFusedMoE"
OURS = (TRITON, "CutlassFusedMoE", "DenseGEMMFusedMoE")
FORMAT_CHECKS = ["values", "tiles", "ids", "scratch", "capture"]
CHECKING_SHARE = 0.45  # of the time limit, at most
MOST_JOBS = 16

TRANSFORMERS = ("grouped_mm", "batched_mm")
OTHER_PEERS = ("vllm", "flashinfer", "sonicmoe")
DECODE_TO_PREFILL, SONIC_TOKENS = (1, 32, 512, 8192), (32768,)
FOUR_BIT = ("int4", "mxfp4", "nvfp4")
FP8 = ("fp8:fp8", "FP8_BLOCK_SCALES:fp8")
# In order of importance: the last are dropped if time runs out.
BENCHMARKS: dict[str, dict[str, Any]] = {
    "qwen3": {"model": "qwen3-30b-a3b", "tokens": DECODE_TO_PREFILL},
    "sonic-1024": {"model": "E=128,K=8,H=4096,I=1024", "tokens": SONIC_TOKENS},
    "qwen3-4bit": {"model": "qwen3-30b-a3b", "tokens": (1, 32), "formats": FOUR_BIT},
    "sonic-1024-fp8": {"model": "E=128,K=8,H=4096,I=1024", "tokens": SONIC_TOKENS, "formats": FP8},
    "mixtral": {"model": "mixtral-8x7b", "tokens": DECODE_TO_PREFILL},
    "deepseek-v3-ep8": {"model": "deepseek-v3-ep8", "tokens": DECODE_TO_PREFILL},
    "sonic-2048": {"model": "E=64,K=4,H=4096,I=2048", "tokens": SONIC_TOKENS},
    "sonic-512": {"model": "E=256,K=16,H=4096,I=512", "tokens": SONIC_TOKENS},
    "sonic-256": {"model": "E=256,K=16,H=4096,I=256", "tokens": SONIC_TOKENS},
    "qwen3-eager": {"model": "qwen3-30b-a3b", "tokens": (1, 32), "cuda_graph": False},
}
# Timed again with the other units and peers, apart, so that their faults cost no target's figure.
COMPARED = ("qwen3", "sonic-1024", "mixtral", "deepseek-v3-ep8")
BENCHMARKS |= {f"{name}-others": BENCHMARKS[name] for name in COMPARED}
# No kernel is specialised on a size, so this shape compiles what the large ones will launch.
WARM_UP = {"model": "E=8,K=2,H=256,I=256", "tokens": (1, 8, 128, 1024), "peers": ()}
REHEARSAL = {"model": "E=2,K=1,H=32,I=32", "tokens": (1,), "layer_indices": (0,), "run_times": 1}
# One of each kind. At one tiny shape, the rest would only repeat these.
REHEARSED = ("qwen3", "qwen3-4bit", "qwen3-others")


@dataclass(frozen=True)
class Job:
    name: str
    run: Callable[[], Any]


def join_a_group_of_one(device: str) -> None:
    """Units with fused communication need a process group even on one rank."""
    backend = "nccl" if device == "cuda" else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def run_kit(unit: str, device: str, **filters: Any) -> UnitReport:
    if unit not in OURS:
        join_a_group_of_one(device)
    return check_unit(unit, device=device, **filters)


def part_of(check: str, case: Case) -> str:
    """Which job has this case of the Triton unit. Cases that share kernels go together."""
    name = base_name(case.format)
    if name == "unquantized":
        if check == "activations":
            return f"activations {case.dtype}"
        return f"part {list(CHECKS).index(check) % 3 + 1}"
    if check in FORMAT_CHECKS:
        return name
    return f"{name} {'activations' if check == 'activations' else 'rest'}"


def run_part(part: str, device: str, size: Size = "normal") -> UnitReport:
    """A slice of the unfiltered kit. A filtered run has other cases, so those would not add up."""
    place = torch.zeros(1, device=device).device
    (unit,) = units_named(TRITON)
    subject = Subject(unit=unit, device=place, environment=detect_environment(place), size=size)
    plan = [(c, case) for c, case in planned_cases(subject) if part_of(c.name, case) == part]
    return run_cases(Judge(subject), plan)


def run_tests(*arguments: str) -> None:
    import pytest

    os.chdir(ROOT)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # an image's plug-ins may be broken
    if status := pytest.main(["-q", "-m", "kernels", "-p", "no:cacheprovider", *arguments]):
        raise RuntimeError(f"pytest exited with {int(status)}")


def run_bench(**settings: Any) -> None:
    report = run_benchmark(BenchSettings(**settings))
    refused = {name: why for name, why in report.skipped.items() if name.startswith(TRITON)}
    if faults := report.failed | refused:
        raise RuntimeError(str(faults))


def other_units() -> list[str]:
    """Providers' units whose provider is installed."""
    env = detect_environment(torch.device("cpu"))  # only for what is installed
    return [
        unit.__name__
        for unit in all_units()
        if unit.capabilities.device_types == {"cuda"} and not missing_provider(unit, env)
    ]


def checking_jobs(device: str, rehearse: bool) -> Iterator[Job]:
    def kit(unit: str, **filters: Any) -> Job:
        return Job(f"kit {unit}", partial(run_kit, unit, device, **filters))

    def part(name: str) -> Job:
        size: Size = "small" if rehearse else "normal"
        return Job(f"kit {TRITON} {name}", partial(run_part, name, device, size))

    def tests(file: str, selection: str) -> Job:
        return Job(
            f"tests {file} {selection}", partial(run_tests, f"tests/gpu/{file}", "-k", selection)
        )

    def warm_up(*formats: str) -> Job:
        shape = REHEARSAL if rehearse else WARM_UP
        settings = shape | {"device": device, "backends": TRITON, "run_times": 1, "peers": ()}
        return Job(f"warm-up {' '.join(formats)}", partial(run_bench, formats=formats, **settings))

    if rehearse:
        yield from (kit(unit, checks=["values"], formats=["unquantized"]) for unit in OURS)
        yield part("mxfp4")
        yield tests("test_triton_kernels.py", "rounding")
        yield warm_up(FP8[1])
        return
    quantized = [name for name in dict.fromkeys(map(base_name, FORMATS)) if name != "unquantized"]
    yield from (kit(unit) for unit in OURS[1:])
    yield from (part(f"part {number}") for number in (1, 2, 3))
    yield tests("test_cuda.py", "not compiled")
    yield tests("test_triton_kernels.py", "every_tile")
    yield from (warm_up("unquantized", *FP8), warm_up(*FOUR_BIT))
    yield from map(part, quantized)
    yield from (part(f"activations {dtype}") for dtype in DTYPES)
    yield tests("test_cuda.py", "compiled")
    yield tests("test_triton_kernels.py", "not every_tile")
    yield from (kit(unit) for unit in other_units())
    # Last, because they compile the most kernels. The Triton unit's record needs them too.
    yield from (part(f"{name} {rest}") for rest in ("rest", "activations") for name in quantized)


def benchmark_jobs(device: str, rehearse: bool, folder: Path) -> Iterator[Job]:
    # The benchmark of one rank has no process group for a unit with fused communication.
    units = (*OURS[:2], *(unit for unit in other_units() if not unit.startswith("MegaMoE")))
    for name, own in BENCHMARKS.items():
        is_comparison = name.endswith("-others")
        settings = {
            "device": device,
            "backends": units if is_comparison else TRITON,
            "peers": () if "formats" in own else OTHER_PEERS if is_comparison else TRANSFORMERS,
            "moe_max_num_tokens": max(own["tokens"]),  # in one piece, as the peers run it
            "cuda_graph": device == "cuda",
            "max_seconds": 0.5,
            "output": folder / f"{name}.json",
        }
        settings |= own | (REHEARSAL if rehearse else {})
        if name in REHEARSED or not rehearse:
            yield Job(f"benchmark {name}", partial(run_bench, **settings))


def _child(job: Job, log: Path, answer: Any) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    try:
        answer.send(("ok", job.run()))
    except Exception as error:
        traceback.print_exc()
        answer.send((f"failed: {type(error).__name__}: {error}", None))
    sys.stdout.flush()


def run_job(job: Job, logs: Path, deadline: float) -> tuple[str, Any]:
    """("ok" or what went wrong, the job's result)."""
    if time.monotonic() >= deadline:
        return "not started: out of time", None
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    log = logs / f"{'-'.join(job.name.replace(':', ' ').split())}.log"
    process = context.Process(target=_child, args=(job, log, theirs))
    process.start()
    theirs.close()
    try:
        if not ours.poll(deadline - time.monotonic()):
            return "stopped: out of time", None
        status, result = ours.recv()
        process.join(2)
    except EOFError:
        process.join(2)
        return f"failed: its process ended with {process.exitcode}", None
    finally:
        process.kill()
        process.join()
    if isinstance(result, UnitReport) and not result.passed:
        status = f"failed: {result.describe()}" if result.failures else report_verdict(result)
    return status, result


def targets(folder: Path) -> Iterator[dict[str, Any]]:
    """Each H100 target beside its measurement, which is None if there is none."""

    def row(name: str, tokens: int, weights: str = "") -> dict[str, Any]:
        path = folder / f"{name}.json"
        rows = json.loads(path.read_text())["rows"] if path.exists() else []
        ours = (r for r in rows if r["candidate"].startswith(TRITON) and r["tokens"] == tokens)
        return next((r for r in ours if weights in ("", r["format"].partition(":")[0])), {})

    def speedup(plain: dict[str, Any], quantized: dict[str, Any]) -> float | None:
        return plain["ms"] / quantized["ms"] if plain and quantized else None

    def target(what: str, least: float, measured: float | None) -> dict[str, Any]:
        is_met = None if measured is None else measured >= least
        return {"what": what, "target": least, "measured": measured, "met": is_met}

    prefill = row("sonic-1024", SONIC_TOKENS[0])
    yield target("bf16 prefill, TFLOP/s", 500, prefill.get("tflops"))
    for name in ("qwen3", "mixtral", "deepseek-v3-ep8"):
        for tokens, least in ((1, 0.75), (32, 0.85)):
            share = row(name, tokens).get("share_of_limit")
            yield target(f"{name}, {tokens} tokens, share of bandwidth", least, share)
    for tokens in DECODE_TO_PREFILL:
        ratios = row("qwen3", tokens).get("ratios", {})
        best = min((r for peer, r in ratios.items() if peer.endswith(TRANSFORMERS)), default=None)
        yield target(f"qwen3, {tokens} tokens, times transformers' best", 1.5, best)
    for name in (text.partition(":")[0] for text in FP8):
        quantized = row("sonic-1024-fp8", SONIC_TOKENS[0], name)
        yield target(f"{name} prefill, times bf16", 1.5, speedup(prefill, quantized))
    for name in FOUR_BIT:
        for tokens in (1, 32):
            ratio = speedup(row("qwen3", tokens), row("qwen3-4bit", tokens, name))
            yield target(f"{name}, {tokens} tokens, times bf16", 2.5, ratio)


def save_evidence(
    reports: list[UnitReport], hashes: dict[str, dict[str, str]], folder: Path
) -> None:
    """A unit earns a record only if its reports together have every case of the kit."""
    for unit in all_units():
        if ran := [r for r in reports if r.unit == unit.__name__ and not r.not_run]:
            merged = replace(ran[0], results=tuple(r for report in ran for r in report.results))
            try:
                print("wrote", Record.of(unit, merged, hashes[merged.unit]).save(folder))
            except ValueError as error:
                print(f"no record for {merged.unit}: {error}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write here, in the checkout's layout")
    parser.add_argument("--seconds", type=float, default=450, help="the limit for all of it")
    parser.add_argument("--only", choices=("checks", "benchmarks"))
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU")
    arguments = parser.parse_args()
    started, rehearse = time.monotonic(), arguments.rehearse
    if rehearse and arguments.output is None:
        parser.error("--rehearse needs --output: its results are not to be committed")
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --rehearse runs on the CPU")

    device, output = "cpu" if rehearse else "cuda", (arguments.output or ROOT).resolve()
    folder, logs = output / "docs/results/gpu", output / "build/gpu-logs"
    for path in (folder, logs):
        path.mkdir(parents=True, exist_ok=True)
    # Jobs are forked from a process that has imported torch but never touched CUDA.
    multiprocessing.set_forkserver_preload(["torch"])
    outcomes: dict[str, tuple[str, Any]] = {}
    other_half = {}
    if arguments.only and (folder / "summary.json").exists():
        earlier = json.loads((folder / "summary.json").read_text())["jobs"]
        keeps_benchmarks = arguments.only == "checks"
        other_half = {
            name: status
            for name, status in earlier.items()
            if name.startswith("benchmark") == keeps_benchmarks
        }

    def record(job: Job, outcome: tuple[str, Any]) -> None:
        outcomes[job.name] = outcome
        print(f"[{time.monotonic() - started:3.0f} s] {job.name}: {outcome[0]}", flush=True)
        jobs = other_half | {name: status for name, (status, _) in outcomes.items()}
        summary = {"format": "moe-core gpu run", "version": 1, "rehearsal": rehearse}
        summary |= {"jobs": jobs, "targets": list(targets(folder))}
        (folder / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")

    if arguments.only != "benchmarks":
        deadline = started + arguments.seconds * (1 if arguments.only else CHECKING_SHARE)
        hashes = {unit.__name__: source_hashes(unit) for unit in all_units()}
        with ThreadPoolExecutor(min(MOST_JOBS, os.cpu_count() or 1)) as pool:
            jobs = checking_jobs(device, rehearse)
            running = {pool.submit(run_job, job, logs, deadline): job for job in jobs}
            for future in as_completed(running):
                record(running[future], future.result())
        reports = [result for _, result in outcomes.values() if isinstance(result, UnitReport)]
        save_evidence(reports, hashes, output / "moe_core/testing/recorded")
    if arguments.only != "checks":
        for name in BENCHMARKS:  # an earlier run's figure must not pass for this one's
            (folder / f"{name}.json").unlink(missing_ok=True)
        for job in benchmark_jobs(device, rehearse, folder):
            record(job, run_job(job, logs, started + arguments.seconds))
        for target in targets(folder):
            verdict = {True: "met", False: "MISSED", None: "not measured"}[target["met"]]
            figure = "" if target["measured"] is None else f"{target['measured']:.3g}"
            print(f"{target['what']:<52}{figure:>8}  of {target['target']:<5} {verdict}")
    print(f"Results are in {folder}, and each job's output is in {logs}")
    return int(
        any(status.startswith(("failed", "stopped", "not")) for status, _ in outcomes.values())
    )


if __name__ == "__main__":
    sys.exit(main())
