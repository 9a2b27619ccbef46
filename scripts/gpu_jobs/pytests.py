"""The tests in tests/gpu, as one job for each."""

import contextlib
import io
import re
from functools import partial
from pathlib import Path

import pytest

from .kit import OURS, TRITON
from .pool import Job, Outcome

ROOT = Path(__file__).resolve().parents[2]
_OPTIONS = ("-q", "-m", "kernels", "-p", "no:cacheprovider", "-p", "no:faulthandler", "-s")
_LARGE = re.compile("2_to_the_31|32_bits")


class _Observer:
    def __init__(self) -> None:
        self.tests: list[str] = []
        self.reports: list[pytest.CollectReport | pytest.TestReport] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = [item.nodeid for item in session.items]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.reports.append(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def run_test(test: str) -> Outcome:
    observer = _Observer()
    status = pytest.main([*_OPTIONS, "--tb=short", f"{ROOT}/{test}"], plugins=[observer])
    for report in observer.reports:
        if report.failed:
            return Outcome("failed", report.longreprtext)
    if status:
        return Outcome("failed", f"pytest exited with {int(status)}")
    skips = [report.longreprtext for report in observer.reports if report.skipped]
    return Outcome("skipped", skips[0]) if skips else Outcome("passed")


def pytest_jobs() -> list[Job]:
    """A file that cannot be imported is a job too, which fails."""
    observer, folder = _Observer(), ROOT / "tests/gpu"
    kit = folder / "test_triton_conformance.py"  # whose cases are jobs of their own
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pytest.main([*_OPTIONS, "--collect-only", f"--ignore={kit}", str(folder)], [observer])
    if not observer.tests:
        raise RuntimeError(f"pytest found no tests in {folder}:\n{output.getvalue()}")
    return [
        Job(
            f"{next((unit for unit in OURS if unit in test), TRITON)}, tests",
            test,
            partial(run_test, test),
            is_large=bool(_LARGE.search(test)),
        )
        for test in (*(r.nodeid for r in observer.reports if r.failed), *observer.tests)
    ]
