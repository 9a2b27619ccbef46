"""What a run of the kit found."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

Status = Literal["passed", "failed", "refused", "skipped"]
Label = Literal["ran", "interpreted", "compiled", "interface checked", "source read"]
LABELS: tuple[Label, ...] = get_args(Label)  # the strongest first

_VERSION = 1
_FAILURES_SHOWN = 2  # for each check


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    check: str
    rule: str
    case: str
    format: str
    status: Status
    detail: str = ""
    replay: str = ""  # for a failure


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a run, filtered or not, shows of one unit on one architecture."""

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


@dataclass(frozen=True, kw_only=True)
class UnitReport:
    unit: str
    family: str
    label: Label
    architecture: str
    device: str
    versions: dict[str, str]
    size: str
    ranks: int
    seed: int
    not_run: str  # why the unit accepts no case here, or ""
    seconds: float
    results: tuple[CaseResult, ...]

    @property
    def failures(self) -> list[CaseResult]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def passed(self) -> bool:
        """Nothing failed, and something ran."""
        ran = any(result.status == "passed" for result in self.results)
        return ran and not self.failures and not self.not_run

    @property
    def evidence(self) -> Evidence:
        """The formats whose values were checked. A run with any failure vouches for none."""
        passes = [r for r in self.results if r.status == "passed"] if self.passed else []
        return Evidence(
            unit=self.unit,
            label=self.label,
            architecture=self.architecture,
            formats=tuple(dict.fromkeys(r.format for r in passes if r.check == "values")),
            device=self.device,
            versions=self.versions,
            passed=dict(Counter(result.check for result in passes)),
            ranks=self.ranks if any(result.check == "ranks" for result in passes) else 1,
        )

    def describe(self) -> str:
        lines = [f"{self.unit} ({self.architecture}, {self.device})"]
        shown: dict[str, CaseResult] = {}  # one fault may fail every check in the same words
        for check in dict.fromkeys(result.check for result in self.results):
            results = [result for result in self.results if result.check == check]
            why = next((r.detail for r in results if r.status == "skipped"), "")
            if all(result.status == "refused" for result in results):
                why = results[0].detail
            lines.append(f"  {check:<17} {_tally(results)}" + (f" ({why})" if why else ""))
            for failure in [r for r in results if r.status == "failed"][:_FAILURES_SHOWN]:
                shown.setdefault(failure.detail, failure)
        for f in shown.values():
            lines.append(f"FAILED {f.check}. {f.rule}\n  {f.detail}\n  replay: {f.replay}")
        if not self.family:
            lines.append("It declares no family, so only its class name selects it.")
        return "\n".join([*lines, verdict(self)])

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        summary = {"version": _VERSION, "passed": self.passed, "evidence": asdict(self.evidence)}
        return summary | asdict(self)


def verdict(report: UnitReport) -> str:
    """The report in one line."""
    tally = f"{_tally(list(report.results))} in {report.seconds:.0f} s"
    if report.failures:
        return f"{report.unit} FAILED: {tally}"
    if not report.passed:
        return f"{report.unit} did not run: {report.not_run or 'no case applies'}"
    evidence = report.evidence
    earned = f". Evidence: {evidence.claim}, for {', '.join(evidence.formats)}"
    return f"{report.unit} passed: {tally}" + (earned if evidence.formats else "")


def _tally(results: list[CaseResult]) -> str:
    counts = Counter(result.status for result in results)
    order: tuple[Status, ...] = ("failed", "passed", "refused", "skipped")
    return ", ".join(f"{counts[status]} {status}" for status in order if counts[status])
