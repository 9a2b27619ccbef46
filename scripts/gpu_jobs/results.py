"""What a stage has found so far. It is on disk all along, since the run may be killed."""

import io
import json
import tarfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from moe_core.config.files import write_whole

from .pool import Job, Outcome, Status, run_jobs

_SAVE_SECONDS, _PROGRESS_SECONDS = 2, 20
_FAILURES_SHOWN = 10
_UNFINISHED = Outcome("unfinished")


@dataclass(frozen=True, kw_only=True)
class Run:
    """One call of the script."""

    device: str
    is_tiny: bool
    workers: int
    output: Path
    archive: Path | None = None
    conditions: dict[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)
    records: list[Path] = field(default_factory=list)  # those that it has written

    @property
    def results(self) -> Path:
        return self.output / "docs/results/gpu"

    @property
    def logs(self) -> Path:
        return self.output / "build/gpu-logs"

    def say(self, line: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {line}", flush=True)

    def pack(self) -> None:
        if self.archive is None:
            return
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
            for path in (*self.results.glob("*.json"), *self.logs.glob("*.log"), *self.records):
                data = path.read_bytes()  # in one piece, since a worker may replace the file
                entry = tarfile.TarInfo(str(path.relative_to(self.output)))
                entry.size, entry.mtime = len(data), int(time.time())
                archive.addfile(entry, io.BytesIO(data))
        write_whole(self.archive, content.getvalue())


class Stage:
    """Jobs and their outcomes. `findings(stage)` gives more entries for the summary."""

    def __init__(
        self,
        run: Run,
        name: str,
        jobs: Sequence[Job],
        findings: Callable[["Stage"], dict[str, Any]] = lambda _: {},
    ) -> None:
        self.run, self.name, self.findings = run, name, findings
        self.outcomes = dict.fromkeys(jobs, _UNFINISHED)
        for folder in (run.results, run.logs):
            folder.mkdir(parents=True, exist_ok=True)
        for log in run.logs.glob(f"{name}-*.log"):
            log.unlink()
        self.save()

    def work(self, jobs: Sequence[Job], workers: int, deadline: float, label: str = "") -> None:
        label = f"{self.name}-{label}" if label else self.name
        saved = shown = time.monotonic()
        progress = run_jobs(jobs, workers, deadline, self.run.logs, label)
        try:
            for ended in progress:
                for job, outcome in ended.items():
                    self.outcomes[job] = outcome
                    if outcome.status == "failed" and self.count()["failed"] <= _FAILURES_SHOWN:
                        self.run.say(f"FAILED {job.name}: {_shortened(outcome.detail)}")
                if time.monotonic() - saved >= _SAVE_SECONDS:
                    self.save()
                    saved = time.monotonic()
                if time.monotonic() - shown >= _PROGRESS_SECONDS:
                    self.run.say(f"{self.name}: {_tally(self.count())}")
                    shown = time.monotonic()
        finally:
            progress.close()
            self.save()

    def count(self, group: str = "") -> Counter[Status]:
        """Of the groups whose names start with `group`."""
        return Counter(o.status for job, o in self.outcomes.items() if job.group.startswith(group))

    def verdict(self, group: str = "") -> str:
        counts = self.count(group)
        if counts["failed"]:
            return f"FAILED ({_tally(counts)})"
        if counts["unfinished"]:
            return f"INCOMPLETE ({_tally(counts)})"
        return f"{'PASSED' if counts['passed'] else 'NOT RUN'} ({_tally(counts)})"

    @property
    def passed(self) -> bool:
        return self.verdict().startswith("PASSED")

    def verdicts(self) -> dict[str, str]:
        return {group: self.verdict(group) for group in sorted({j.group for j in self.outcomes})}

    def save(self) -> None:
        def having(status: Status) -> Iterable[tuple[Job, Outcome]]:
            return (pair for pair in self.outcomes.items() if pair[1].status == status)

        slowest = sorted(self.outcomes.items(), key=lambda pair: -pair[1].seconds)[:10]
        summary = {
            "format": "moe-core gpu run",
            "version": 2,
            **self.run.conditions,
            "seconds": round(time.monotonic() - self.run.started),
            "verdicts": self.verdicts(),
            **self.findings(self),
            "failed": {job.name: outcome.detail for job, outcome in having("failed")},
            "unfinished": [job.name for job, _ in having("unfinished")],
            "slowest": {job.name: round(o.seconds, 1) for job, o in slowest if o.seconds},
        }
        text = json.dumps(summary, indent=1) + "\n"
        write_whole(self.run.results / f"{self.name}.json", text.encode())
        self.run.pack()


def _tally(counts: Counter[Status]) -> str:
    return ", ".join(f"{counts[s]} {s}" for s in get_args(Status) if counts[s]) or "no jobs"


def _shortened(text: str) -> str:
    """A compiler's message starts with pages of source, and ends with the cause."""
    text = " ".join(text.split())
    return text if len(text) <= 400 else f"{text[:150]} ... {text[-250:]}"
