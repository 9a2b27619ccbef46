"""The conformance kit. Its pytest base class is `moe_core.testing.suite.UnitConformance`."""

from .report import CaseResult, UnitReport
from .runner import check_unit

__all__ = ["CaseResult", "UnitReport", "check_unit"]
