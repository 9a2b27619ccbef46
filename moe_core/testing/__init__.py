"""The conformance kit. Its pytest base class is `moe_core.testing.suite.UnitConformance`."""

from .evidence import Evidence
from .report import CaseResult, UnitReport
from .runner import check_unit

__all__ = ["CaseResult", "Evidence", "UnitReport", "check_unit"]
