"""Evidence on disk. A record comes from the whole kit, and holds for the source that ran."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from moe_contracts import MoEEnvironment, MoEImplBase
from moe_core.config.files import FilePath, read_record, write_whole
from moe_core.resolution.strategy import Strategy

from .checks import CHECKS
from .hashing import source_hashes
from .report import LABELS, Evidence, Label, UnitReport
from .runner import Plan, planned_cases
from .strategies import subject_of
from .strategies.checks import CHECKS as STRATEGY_CHECKS
from .subject import Size, Subject

SHIPPED = Path(__file__).parent / "recorded"
SHIPPED_STRATEGIES = SHIPPED / "strategies"

_FORMAT = "moe-core evidence"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Record(Evidence):
    size: Size | None = None  # None if the kit did not run, and in early records
    declined: dict[str, int] = field(default_factory=dict)  # refused or skipped cases, by check
    hashes: dict[str, str] = field(default_factory=dict)  # `source_hashes`, from before the run

    @classmethod
    def of(
        cls, unit: type[MoEImplBase] | Strategy, report: UnitReport, hashes: dict[str, str]
    ) -> Self:
        """Raises unless the report has every case of the kit, or a failure."""
        settings = {"size": report.size, "ranks": report.ranks, "seed": report.seed}
        subject = subject_for(unit, report.architecture, report.label, **settings)
        planned = {(check.name, str(case)) for check, case in whole_plan(subject)}
        missing = planned - {(result.check, result.case) for result in report.results}
        if missing and not report.failures:
            raise ValueError(f"{len(missing)} of the kit's {len(planned)} cases did not run")
        declined = Counter(r.check for r in report.results if r.status in ("refused", "skipped"))
        evidence = asdict(report.evidence)
        return cls(**evidence, size=subject.size, declined=dict(declined), hashes=hashes)

    def is_stale(self, unit: type) -> bool:
        return self.hashes != source_hashes(unit)

    def save(self, folder: FilePath) -> Path:
        """Replaces the folder's record for this unit, architecture and label."""
        path = Path(folder, f"{self.unit}.{self.architecture}.{self.label.replace(' ', '-')}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        content = {"format": _FORMAT, "version": _VERSION} | asdict(self)
        content["checksum"] = checksum(content)
        write_whole(path, f"{json.dumps(content, indent=1)}\n".encode())
        return path

    @classmethod
    def load(cls, path: FilePath) -> Self:
        return read_record(path, cls, _FORMAT, _VERSION)


def checksum(content: dict[str, Any]) -> str:
    """Tells a saved record from one that was written or edited by hand. It is no signature."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def shipped_records(folder: Path | None = None) -> list[Record]:
    """The records that come with the package, each unit's strongest first."""
    records = [Record.load(path) for path in sorted((folder or SHIPPED).glob("*.json"))]
    return sorted(records, key=lambda record: (record.unit, LABELS.index(record.label)))


def subject_for(
    unit: type[MoEImplBase] | Strategy, architecture: str, label: Label = "ran", **settings: Any
) -> Subject:
    """The subject of a run that earns this label, for listing its cases on any machine."""
    sm = int(architecture.removeprefix("sm_")) if architecture.startswith("sm_") else None
    environment = MoEEnvironment(
        device_type="cuda" if sm else architecture, sm=sm, triton_interpreter=label == "interpreted"
    )
    device = torch.device(environment.device_type if label == "ran" else "cpu")
    if issubclass(unit, MoEImplBase):
        return Subject(unit=unit, device=device, environment=environment, **settings)
    return replace(subject_of(unit, environment), **settings)


def whole_plan(subject: Subject) -> Plan:
    return planned_cases(subject, (STRATEGY_CHECKS if subject.strategy else CHECKS).values())
