"""The conformance kit. Its pytest base class is `moe_core.testing.suite.UnitConformance`."""

from .report import CaseResult, UnitReport
from .runner import check_unit
from .strategies import check_strategy

__all__ = ["CaseResult", "UnitReport", "check_strategy", "check_unit"]
