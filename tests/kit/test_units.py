"""Every unit of ours that runs on a CPU, through the whole kit."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_contracts import MoEEnvironment
from moe_core.resolution.resolve import find_units
from moe_core.testing import check_unit
from moe_core.testing.checks import CHECKS
from moe_core.testing.ranks import RankPool
from moe_core.testing.records import shipped_records
from moe_core.testing.subject import Subject
from tests.kit.defects.arithmetic import ReadsTheUnshardedWidth
from tests.kit.defects.offsets import ScratchOffsetsWrap, WeightOffsetsWrap
from tests.kit.defects.register import WRONG
from tests.kit.ours import CPU_UNITS

# Blocks along both axes, and every extra tensor that has to be sharded.
SHARDED_FORMATS = ["unquantized", "fp8_block-32x64", "int4-g32-zero-order-prescale"]


@pytest.mark.parametrize("unit", CPU_UNITS)
def test_a_unit_conforms_and_earns_the_evidence_that_is_shipped(unit):
    report = check_unit(unit)
    assert report.passed, report.describe()
    shipped = [
        record
        for record in shipped_records()
        if (record.unit, record.architecture, record.label) == (unit, "cpu", "ran")
    ]
    renew = "run: make evidence ONLY=cpu"
    assert len(shipped) == 1, renew
    if not shipped[0].is_stale(*find_units(unit)):
        assert shipped[0].formats == report.evidence.formats, renew


@pytest.mark.parametrize("unit", CPU_UNITS)
def test_features_together_on_two_ranks(unit, ranks):
    """For a long run: moe-core check --check together --ranks 2 --fuzz SECONDS --seed N"""
    report = check_unit(unit, checks=["together"], ranks=ranks(2), seed=CPU_UNITS.index(unit) + 1)
    assert report.passed, report.describe()
    assert Counter(result.status for result in report.results)["passed"] >= 6


def test_a_compiled_backward_pass_on_a_rank_with_one_token(ranks):
    case = "dtype=fp32,tokens=1,compiled,backward,ranks=2,dp"
    report = check_unit("CpuFusedMoE", checks=["together"], case=case, ranks=ranks(2))
    assert [result.status for result in report.results] == ["passed"], report.describe()


def test_a_defect_that_only_sharding_shows_is_caught(ranks):
    options = {"formats": ["unquantized"], "dtypes": ["fp32"], "ranks": ranks(2)}
    report = check_unit(ReadsTheUnshardedWidth, checks=["values", "ranks"], **options)
    for result in report.results:
        assert (result.status == "failed") == ("tp=2" in result.case), result
    assert "on rank 0" in report.failures[0].detail


@pytest.mark.slow
@pytest.mark.parametrize("unit", CPU_UNITS)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_layout_and_strategy(unit, size, ranks):
    formats = [] if size == 2 else SHARDED_FORMATS
    report = check_unit(unit, checks=["ranks", "eplb"], formats=formats, ranks=ranks(size))
    assert report.passed, report.describe()
    assert report.evidence.ranks == size


@pytest.mark.slow
def test_offsets_past_32_bits():
    """It takes about 8 GB."""
    report = check_unit("CpuFusedMoE", checks=["offsets"], size="large")
    assert [result.status for result in report.results] == ["passed"] * 2, report.describe()


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "index"), [(ScratchOffsetsWrap, 0), (WeightOffsetsWrap, 1)])
def test_only_a_large_case_catches_an_offset_that_wraps(unit, index):
    subject = Subject(unit=unit, device=torch.device("cpu"), environment=MoEEnvironment())
    case = list(CHECKS["offsets"].cases(replace(subject, size="large")))[index]
    (result,) = check_unit(unit, checks=["offsets"], case=str(case)).results
    assert result.status == "failed" and WRONG in result.detail, result
    assert check_unit(unit, checks=["values", "tiles"], formats=["unquantized"]).passed


@pytest.mark.slow
def test_a_unit_with_fused_communication_on_three_ranks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "fused_communication")
    with RankPool(3) as pool:  # its processes must start after the path is set
        report = check_unit("ring_moe:RingMoE", checks=["ranks", "eplb", "together"], ranks=pool)
    assert report.passed, report.describe()
    passed = [result.case for result in report.results if result.status == "passed"]
    assert any(",dp,dp_padding" in case for case in passed)
    assert not any("tp=" in case or "strategy=" in case for case in passed)
