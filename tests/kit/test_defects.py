"""The kit bites: it catches each defect, and lets the same unit without the defect pass."""

import pytest

from moe_core.testing import check_unit
from tests.kit.defects import DEFECTS
from tests.kit.sound import RoundsEverything, Sound, SoundInTraining, SoundQuantizing


@pytest.mark.parametrize(
    ("unit", "check", "complaint", "formats", "dtype"),
    [pytest.param(*defect, id=defect[0].__name__) for defect in DEFECTS],
)
def test_a_defect_is_caught_by_its_check(unit, check, complaint, formats, dtype):
    report = check_unit(unit, checks=[check], formats=formats.split(), dtypes=dtype.split())
    assert report.failures, report.describe()
    assert any(complaint in failure.detail for failure in report.failures), report.describe()
    assert not report.passed
    assert report.evidence.formats == ()


def test_the_unit_that_the_defects_start_from_passes_their_checks():
    checks = {check for _, check, *_ in DEFECTS}
    report = check_unit(Sound, checks=checks, formats=["unquantized"], dtypes=["bf16", "fp32"])
    assert report.passed, report.describe()


def test_so_does_the_one_with_products_and_adapters_of_its_own():
    checks, formats = ["backward", "products", "adapters"], ["unquantized", "int4"]
    report = check_unit(SoundInTraining, checks=checks, formats=formats)
    assert {result.status for result in report.results} == {"passed"}, report.describe()


def test_rounding_every_intermediate_is_within_tolerance():
    checks = ["values", "exact", "activations", "shapes"]
    report = check_unit(RoundsEverything, checks=checks, formats=["unquantized", "nvfp4"])
    assert report.passed, report.describe()


@pytest.mark.parametrize("rounding", ["fp8", "mxfp8", "nvfp4", "mxfp4", "int8"])
def test_honest_activation_quantization_is_within_tolerance(rounding):
    label = f"mxfp4+{rounding}"
    checks = ["values", "activations", "tiles", "ids", "zeros"]
    report = check_unit(SoundQuantizing, checks=checks, formats=[label], dtypes=["bf16"])
    assert report.passed, report.describe()
    assert report.evidence.formats == (label,)
