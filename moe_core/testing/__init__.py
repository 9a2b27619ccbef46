"""The conformance kit. Its pytest base class is `moe_core.testing.suite.UnitConformance`."""

from .evidence import Evidence
from .ranks import RankPool
from .report import CaseResult, UnitReport
from .runner import check_unit

__all__ = ["CaseResult", "Evidence", "RankPool", "UnitReport", "check_unit"]
