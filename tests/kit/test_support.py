"""The shipped evidence, and the table that is made from it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from moe_contracts import MoEImplBase, MoEStaticCapability
from moe_core.resolution.resolve import find_units
from moe_core.testing.evidence import Evidence, shipped_evidence
from moe_core.testing.support_table import accepted_formats, environment_of, render, support_page
from tests.kit.sound import Steps

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "evidence_v1.json"


def test_the_support_page_is_current():
    renew = "run: python -m moe_core.testing.support_table > docs/support.md"
    assert (ROOT / "docs" / "support.md").read_text() == support_page(), renew


@pytest.mark.parametrize(
    "record", shipped_evidence(), ids=lambda r: f"{r.unit}-{r.architecture}-{r.label}"
)
def test_a_record_vouches_only_for_formats_that_its_unit_accepts(record):
    (unit,) = find_units(record.unit)
    is_interpreted = record.label == "interpreted"
    environment = replace(environment_of(record.architecture), triton_interpreter=is_interpreted)
    assert record.formats, "a run that failed was recorded"
    assert set(record.formats) <= set(accepted_formats(unit, environment))


def test_a_cell_has_the_strongest_evidence_for_its_own_format_and_architecture():
    class Mine(Steps, MoEImplBase):
        capabilities = MoEStaticCapability(
            device_types={"cuda"}, weight_formats={"unquantized", "int8", "int4"}
        )

    records = [
        Evidence(unit="Mine", label="ran", architecture="sm_90", formats=("int4",), device="H100"),
        Evidence(unit="Mine", label="compiled", architecture="sm_90", formats=("int4", "int8")),
    ]
    page = render([Mine], records).splitlines()
    assert "| Mine | sm_90 | unchecked | - | - | - | - | - | - | compiled | ran |" in page
    assert "| Mine | sm_80 | unchecked | - | - | - | - | - | - | unchecked | unchecked |" in page
    assert not any(line.startswith("| Mine | cpu") for line in page)
    assert any("ran on H100" in line for line in page)


def test_a_stored_record_opens():
    record = Evidence.load(STORED)
    assert (record.unit, record.label, record.formats) == ("VanillaMoE", "ran", ("mxfp4",))
    assert record.passed == {"values": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": "x"}, "not a moe-core evidence file"),
        ({"label": "x"}, "label"),
    ],
)
def test_another_file_is_refused_by_name(tmp_path, change, message):
    path = tmp_path / "other.json"
    path.write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(ValueError, match=f"other.json.*{message}"):
        Evidence.load(path)
