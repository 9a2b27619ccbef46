"""The third stage: races and stray accesses, which a right result on one call does not rule out."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from moe_core.testing.case import Case
from moe_core.testing.runner import planned_cases
from moe_core.testing.trial import Trial

from .kit import TRITON, run_case, subject_of
from .pool import Job, Outcome
from .results import Run, Stage

TOOLS = ("memcheck", "synccheck", "racecheck")
SANITIZED_CHECKS = ("tuning", "tiles", "forward")  # every tile of every format, and routing
_SHARDS = 4  # for each tool
_ERROR_STATUS = 86

# Each upcasts its weights in the registers that wgmma reads.
REPEATED_FORMATS = ("int4-g128-fp16", "mxfp4", "nvfp4", "fp8_block")
_LARGE = Case(experts=8, top_k=4, hidden=2048, width=1024)
_PERIOD = 61  # a long batch repeats this many rows, to spare the oracle


def repeat_calls(device: str, case: Case, token_counts: tuple[int, ...], calls: int) -> Outcome:
    trial = Trial(subject_of(TRITON, device), case.but(tokens=_PERIOD))
    for tokens in token_counts:
        rows = [token % _PERIOD for token in range(tokens)]
        inputs = trial.batch[rows].on(trial.device)
        first = trial.layer.forward_routed(*inputs)
        trial.verify(first, trial.expected[rows], f"with {tokens} tokens")
        # The host does not wait between calls, so each launch overlaps the one before.
        differing = torch.stack(
            [
                (
                    trial.layer.forward_routed(*inputs).view(torch.uint8) != first.view(torch.uint8)
                ).any()
                for _ in range(calls)
            ]
        )
        if count := int(differing.sum()):
            return Outcome("failed", f"with {tokens} tokens, {count} of {calls} calls differed")
    return Outcome("passed")


def sanitized_cases(device: str, shard: int, shards: int) -> list[tuple[str, Case]]:
    """A format's cases share kernels, so they stay in one shard."""
    plan = planned_cases(subject_of(TRITON, device))
    cases = [(check.name, case) for check, case in plan if check.name in SANITIZED_CHECKS]
    formats = list(dict.fromkeys(case.format_label for _, case in cases))[shard::shards]
    return [(check, case) for check, case in cases if case.format_label in formats]


def sanitize(tool: str, *arguments: object) -> Outcome:
    """Runs this module under compute-sanitizer, with `arguments`."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        return Outcome("failed", f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    command = [program, "--tool", tool, "--error-exitcode", str(_ERROR_STATUS)]
    # Importing torch can outlast the default timeout, and libraries probe with calls that fail.
    command += ["--launch-timeout", "120", "--report-api-errors", "no", "--print-limit", "20"]
    command += [sys.executable, "-u", "-m", __name__, *map(str, arguments)]
    # Inside one of the allocator's cached blocks, a stray access would go unseen.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    status = subprocess.run(command, env=os.environ | environment).returncode
    if status == _ERROR_STATUS:
        return Outcome("failed", f"{tool} reported errors")
    return Outcome("failed", f"it exited with {status}") if status else Outcome("passed")


def stress_jobs(run: Run) -> Iterator[Job]:
    for name in REPEATED_FORMATS[: 1 if run.is_tiny else None]:
        # Prefill, batch and decode tiles, and one token.
        sizes = (_LARGE.but(format=name), (8192, 96, 8, 1), 300)
        if run.is_tiny:
            sizes = (Case(format=name, top_k=1), (1,), 2)
        yield Job("repeated calls", f"repeat {name}", partial(repeat_calls, run.device, *sizes))
    for tool in () if run.device == "cpu" else TOOLS[: 1 if run.is_tiny else None]:
        for shard in range(1 if run.is_tiny else _SHARDS):
            call = partial(sanitize, tool, run.device, shard, _SHARDS, *[1] * run.is_tiny)
            yield Job(f"compute-sanitizer {tool}", f"{tool} {shard + 1}", call, limit=1800)


def run_stress(run: Run, deadline: float) -> Stage:
    jobs = list(stress_jobs(run))
    stage = Stage(run, "stress", jobs)
    stage.work(jobs, run.workers, deadline)
    return stage


def _run_sanitized(device: str, shard: str, shards: str, most_cases: str = "") -> None:
    torch.set_num_threads(1)
    cases = sanitized_cases(device, int(shard), int(shards))
    cases.sort(key=lambda pair: pair[1].tokens)  # the quickest first
    for check, case in cases[: int(most_cases or len(cases))]:
        print("case", check, case)
        if (outcome := run_case(TRITON, device, check, case)).status == "failed":
            sys.exit(outcome.detail)


if __name__ == "__main__":
    _run_sanitized(*sys.argv[1:])
