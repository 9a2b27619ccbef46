"""The first stage: the conformance kit and tests/gpu, for a verdict on each unit."""

import random
import re
from collections.abc import Iterable
from typing import Any

from .kit import OURS, TRITON, UnitKit, provider_units
from .pool import Job
from .pytests import pytest_jobs
from .results import Run, Stage

# Inductor and transformers take long to start, so these must not be left for the end.
_SLOW = re.compile(r" compile |test_compiled_|transformers")
_TINY = re.compile(
    r" values dtype=bf16,tokens=19$|Dense\w+ capture dtype=bf16,tokens=4$"
    r"|test_the_transformers_loader|joins_its_second_stream|test_rounding"
)


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The most valuable first.

    Neighbours in the kit share kernels, and workers would each compile the same one at once.
    So jobs of equal value are shuffled.
    """

    def rank(job: Job) -> int:
        unit, _, part = job.group.partition(", ")
        if unit != TRITON:
            return 3 if unit in OURS else 4
        if job.is_large or _SLOW.search(job.name):
            return 0
        return 1 if part == "core cases" else 2

    shuffled = list(jobs)
    random.Random(0).shuffle(shuffled)
    return sorted(shuffled, key=rank)


def run_checks(run: Run, deadline: float) -> Stage:
    units = OURS if run.is_tiny else (*OURS, *provider_units())
    kits = {unit: UnitKit(unit, run.device) for unit in units}
    jobs = in_order([*(job for kit in kits.values() for job in kit.jobs), *pytest_jobs()])
    if run.is_tiny:
        jobs = [job for job in jobs if _TINY.search(job.name)]
    if refusal := kits[TRITON].subject.refusal:
        raise RuntimeError(f"{TRITON} does not run here: {refusal}")
    records: dict[str, str] = {}

    def findings(stage: Stage) -> dict[str, Any]:
        for unit in kits.keys() - records.keys():
            folder = run.output / "moe_core/testing/recorded"
            if path := kits[unit].save_record(stage.outcomes, folder):
                run.records.append(path)
                records[unit] = path.name
                run.say(f"wrote {path}")
        return {"units": {unit: stage.verdict(f"{unit},") for unit in units}, "records": records}

    stage = Stage(run, "checks", jobs, findings)
    stage.work(jobs, run.workers, deadline)
    for unit in units:
        print(f"{unit}: {stage.verdict(f'{unit},')}; {records.get(unit, 'no record')}")
    return stage
