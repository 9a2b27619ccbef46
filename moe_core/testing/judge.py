"""From one case of one check to its result."""

import shlex
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .case import Case
from .catalog import ACTIVATION_FORMATS
from .fuzz import shrink
from .ranks import RankFailure, RankPool
from .report import CaseResult, Status
from .subject import Subject
from .trial import Broken, Check, Refused, Skipped, Trial


@dataclass
class Judge:
    """Runs cases, and shrinks the first failure of each check."""

    subject: Subject
    pool: RankPool | None = None
    has_double: bool = False  # a test double stands in for the unit's provider
    shrinks: bool = True
    _failed_checks: set[str] = field(default_factory=set)

    def __call__(self, check: Check, case: Case) -> CaseResult:
        status, detail = self._attempt(check, case)
        if status == "failed" and self.shrinks and check.name not in self._failed_checks:
            self._failed_checks.add(check.name)
            case, detail = self._shrink(check, case, detail)
        return CaseResult(
            check=check.name,
            rule=check.rule,
            case=str(case),
            format=_rows_of(case) if self.subject.strategy else case.format_label,
            status=status,
            detail=detail,
            replay=self._replay(check, case) if status == "failed" else "",
        )

    def _attempt(self, check: Check, case: Case) -> tuple[Status, str]:
        try:
            trial = Trial(self.subject, case, self.pool if case.ranks > 1 else None)
            _call_as(f"replay: {self._replay(check, case)}", lambda: check.run(trial))
        except (Broken, RankFailure) as error:
            return "failed", str(error)
        except Refused as error:
            return "refused", str(error)
        except Skipped as error:
            return "skipped", str(error)
        except Exception as error:  # whatever a unit accepts has to run
            return "failed", f"{type(error).__name__} at {_place(error)}: {error}"
        return "passed", ""

    def _shrink(self, check: Check, case: Case, detail: str) -> tuple[Case, str]:
        details = {case: detail}

        def fails(simpler: Case) -> bool:
            status, details[simpler] = self._attempt(check, simpler)
            return status == "failed" and _kind(details[simpler]) == _kind(detail)

        is_costly = self.subject.size != "normal" or case.ranks > 1 or case.warm_up
        case = shrink(case, fails, attempts=8 if is_costly else 40)
        return case, details[case]

    def _replay(self, check: Check, case: Case) -> str:
        unit, device = self.subject.tested, self.subject.device
        is_ours = unit.__module__.startswith(("moe_backends.", "moe_core."))
        name = unit.__name__ if is_ours else f"{unit.__module__}:{unit.__qualname__}"
        if self.has_double:  # the command line cannot install a test double
            call = "check_strategy" if self.subject.strategy else "check_unit"
            return f"{call}({name!r}, checks=[{check.name!r}], case='{case}', environment=...)"
        words = ["moe-core", "check", name, "--check", check.name, "--case", str(case)]
        words += ["--device", str(device)] if device.type != "cpu" else []
        prefix = "TRITON_INTERPRET=1 " if self.subject.environment.triton_interpreter else ""
        return prefix + shlex.join(words)


def _rows_of(case: Case) -> str:
    """The format of the rows that a strategy carries."""
    return case.variant if case.variant in ACTIVATION_FORMATS else case.dtype


def _kind(detail: str) -> str:
    """The start of a complaint without its numbers, so that shrinking keeps to one fault."""
    return "".join(filter(str.isalpha, detail))[:12]


def _call_as(name: str, run: Callable[[], None]) -> None:
    """Puts `name` on the stack, which is all that is printed if a kernel kills the process."""

    def frame() -> None:
        run()

    frame.__code__ = frame.__code__.replace(co_name=name)
    frame()


def _place(error: Exception) -> str:
    """The last line outside torch, which is the one that misused it."""
    frames, library = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
    frame = [f for f in frames if not Path(f.filename).is_relative_to(library)][-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"
