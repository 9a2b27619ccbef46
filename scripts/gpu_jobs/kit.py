"""The conformance kit as one job for each case, and the records that those jobs earn."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from moe_core.resolution import all_units, detect_environment
from moe_core.resolution.eligibility import missing_provider
from moe_core.testing.case import Case
from moe_core.testing.checks import CHECKS
from moe_core.testing.hashing import source_hashes
from moe_core.testing.judge import Judge
from moe_core.testing.records import Record
from moe_core.testing.runner import planned_cases, run_cases, units_named
from moe_core.testing.subject import Subject

from .pool import Job, Outcome

TRITON = "TritonFusedMoE"
OURS = (TRITON, "CutlassFusedMoE", "DenseGEMMFusedMoE")
# Together these reach every format, tile and tuning choice, routing, and graph replay.
CORE_CHECKS = ("values", "tiles", "tuning", "forward", "scratch", "capture")


def provider_units() -> list[str]:
    """Providers' units whose provider is installed."""
    env = detect_environment(torch.device("cpu"))  # only for what is installed
    return [
        unit.__name__
        for unit in all_units()
        if unit.capabilities.device_types == {"cuda"} and not missing_provider(unit, env)
    ]


@functools.cache
def subject_of(unit: str, device: str) -> Subject:
    place = torch.zeros(1, device=device).device
    return Subject(unit=units_named(unit)[0], device=place, environment=detect_environment(place))


def run_case(unit: str, device: str, check: str, case: Case) -> Outcome:
    if unit not in OURS and not torch.distributed.is_initialized():
        # Units with fused communication need a process group even on one rank.
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    report = run_cases(Judge(subject_of(unit, device), shrinks=False), [(CHECKS[check], case)])
    (result,) = report.results
    if result.status == "failed":
        return Outcome("failed", f"{result.detail}\nreplay: {result.replay}", report)
    return Outcome("passed" if result.status == "passed" else "skipped", result.detail, report)


class UnitKit:
    """One unit's jobs, in the kit's order."""

    def __init__(self, unit: str, device: str) -> None:
        self.subject = subject_of(unit, device)
        self.hashes = source_hashes(self.subject.unit)
        self.jobs = [
            Job(
                f"{unit}, {'core' if check.name in CORE_CHECKS else 'other'} cases",
                f"{unit} {check.name} {case}",
                functools.partial(run_case, unit, device, check.name, case),
                limit=Job.limit if unit in OURS else 1800,  # a provider may build for minutes
            )
            for check, case in (() if self.subject.refusal else planned_cases(self.subject))
        ]

    def save_record(self, outcomes: Mapping[Job, Outcome], folder: Path) -> Path | None:
        """None unless every case has run, and none has failed."""
        own = [outcomes.get(job, Outcome("unfinished")) for job in self.jobs]
        statuses = {outcome.status for outcome in own}
        if "passed" not in statuses or statuses & {"failed", "unfinished"}:
            return None
        report = replace(own[0].value, results=tuple(o.value.results[0] for o in own))
        if report.label != "ran":
            return None
        return Record.of(self.subject.unit, report, self.hashes).save(folder)
