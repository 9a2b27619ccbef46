"""What is known about each unit, for each format and architecture."""

import json
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

from moe_core.config.files import read_record, write_whole

Label = Literal["ran", "interpreted", "compiled", "interface checked", "source read"]
LABELS: tuple[Label, ...] = get_args(Label)  # the strongest first
SHIPPED = Path(__file__).parent / "recorded"

_FORMAT = "moe-core evidence"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One kind of evidence for one unit on one architecture. `UnitReport.evidence` makes it."""

    unit: str
    label: Label
    architecture: str  # "cpu", or such as "sm_90"
    formats: tuple[str, ...]  # such as "int4", or "fp8_block+fp8" with quantized activations
    device: str = ""  # what it ran on
    versions: dict[str, str] = field(default_factory=dict)
    passed: dict[str, int] = field(default_factory=dict)  # cases, by check
    ranks: int = 1

    def __post_init__(self) -> None:
        if self.label not in LABELS:
            raise ValueError(f"label is one of {', '.join(LABELS)}, not {self.label!r}")
        if not (self.unit.isidentifier() and self.architecture.isidentifier()):
            raise ValueError(f"{self.unit!r} and {self.architecture!r} must be plain names")

    @property
    def claim(self) -> str:
        return f"ran on {self.device}" if self.label == "ran" else self.label

    def save(self, folder: str | PathLike[str]) -> Path:
        """Replaces the folder's record for this unit, architecture and label."""
        path = Path(folder, f"{self.unit}.{self.architecture}.{self.label.replace(' ', '-')}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        record = {"format": _FORMAT, "version": _VERSION} | asdict(self)
        write_whole(path, f"{json.dumps(record, indent=1)}\n".encode())
        return path

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Evidence":
        return read_record(path, cls, _FORMAT, _VERSION)


def shipped_evidence() -> list[Evidence]:
    """The records that come with the package, each unit's strongest first."""
    records = [Evidence.load(path) for path in sorted(SHIPPED.glob("*.json"))]
    return sorted(records, key=lambda record: (record.unit, LABELS.index(record.label)))
