"""The kit as a pytest base class. It needs the `testing` extra."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pytest

from moe_contracts import MoEImplBase

from .checks import CHECKS
from .runner import check_unit

__all__ = ["UnitConformance"]


class UnitConformance:
    """A subclass whose name starts with `Test` gets one test for each check."""

    unit: ClassVar[str | type[MoEImplBase]]
    options: ClassVar[Mapping[str, Any]] = {}  # for `check_unit`, such as {"device": "cuda"}

    @pytest.mark.parametrize("check", CHECKS)
    def test_conforms(self, check: str) -> None:
        report = check_unit(self.unit, checks=[check], **self.options)
        if report.failures:
            pytest.fail(report.describe(), pytrace=False)
        if not report.passed:
            reasons = [report.not_run, *(result.detail for result in report.results)]
            pytest.skip(next(filter(None, reasons), "no case applies"))
