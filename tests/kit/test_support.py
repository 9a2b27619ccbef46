"""The shipped records, and the page that is made from them."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from moe_contracts import MoEImplBase, MoEStaticCapability
from moe_core.resolution.resolve import find_units
from moe_core.testing.catalog import DTYPES
from moe_core.testing.hashing import source_hashes
from moe_core.testing.records import (
    SHIPPED,
    Record,
    checksum,
    subject_for,
    whole_plan,
)
from moe_core.testing.strategies import strategy_named
from moe_core.testing.strategies.exchanges import QUANTIZED
from scripts.support_page import PAGE, accepted_formats, render, support_page
from tests.kit.sound import Steps, unlisted

STORED = Path(__file__).parents[1] / "stored"


def test_the_support_page_is_in_step_with_the_records_and_the_source():
    renew = "`make evidence` renews the records, and `make support` only marks them as stale"
    assert PAGE.read_text() == support_page(), renew


def audit(path):
    """A stale record claims nothing of the present source, so it need only be genuine."""
    content = json.loads(path.read_text())
    assert content.pop("checksum", None) == checksum(content), "it was written or edited by hand"
    record = Record.load(path)
    assert record.formats, "a run that failed was recorded"
    unit = strategy_named(record.unit) or find_units(record.unit)[0]
    if record.is_stale(unit):
        return
    if issubclass(unit, MoEImplBase):
        accepted = accepted_formats(unit, record.architecture, record.label)
    else:  # a strategy's formats are those of the rows that it carries
        accepted = [*DTYPES, *QUANTIZED]
    assert set(record.formats) <= set(accepted), "it vouches for a format that the unit refuses"
    if record.label in ("compiled", "source read"):
        assert not record.passed, "it counts cases, though none ran"
        return
    assert record.size, "it does not say at what size it ran"
    subject = subject_for(
        unit, record.architecture, record.label, size=record.size, ranks=record.ranks
    )
    planned = Counter(check.name for check, _ in whole_plan(subject))
    missing = planned - Counter(record.passed) - Counter(record.declined)
    assert not missing, "it covers only a part of the kit"


@pytest.mark.parametrize("path", sorted(SHIPPED.rglob("*.json")), ids=lambda path: path.stem)
def test_a_shipped_record_is_genuine_and_whole(path):
    audit(path)


def test_a_record_that_is_partial_or_written_by_hand_fails_the_audit(tmp_path):
    (unit,) = find_units("TritonFusedMoE")
    partial = Record(
        unit="TritonFusedMoE",
        label="ran",
        architecture="sm_90",
        device="H100",
        formats=("int4",),
        passed={"values": 3},
        size="small",
        hashes=source_hashes(unit),
    )
    with pytest.raises(AssertionError, match="only a part of the kit"):
        audit(partial.save(tmp_path))
    with pytest.raises(AssertionError, match="though none ran"):
        audit(replace(partial, label="source read").save(tmp_path))

    audit(path := replace(partial, label="compiled", passed={}).save(tmp_path))
    path.write_text(path.read_text().replace('"compiled"', '"ran"'))
    for forged in (path, shutil.copy(STORED / "evidence_v1.json", tmp_path)):
        with pytest.raises(AssertionError, match="by hand"):
            audit(Path(forged))


@unlisted
class Mine(Steps, MoEImplBase):
    capabilities = MoEStaticCapability(
        device_types={"cuda"}, weight_formats={"unquantized", "int8", "int4"}
    )


def mine(label, *formats, **fields):
    fields = {"device": "H100", "hashes": source_hashes(Mine)} | fields
    return Record(unit="Mine", label=label, architecture="sm_90", formats=formats, **fields)


def test_a_cell_has_the_strongest_evidence_for_its_own_format_and_architecture():
    page = render([Mine], [mine("ran", "int4"), mine("compiled", "int4", "int8")]).splitlines()
    assert "| Mine | sm_90 | unchecked | - | - | - | - | - | - | compiled | ran | - | - |" in page
    assert (
        "| Mine | sm_80 | unchecked | - | - | - | - | - | - | unchecked | unchecked | - | - |"
        in page
    )
    assert not any(line.startswith("| Mine | cpu") for line in page)
    assert any("ran on H100" in line for line in page)


@pytest.mark.parametrize("changed", ["unit", "kit", None])
def test_a_record_with_another_hash_or_none_is_stale(changed):
    hashes = source_hashes(Mine) | {changed: "0"} if changed else {}
    records = [mine("ran", "int4", "int8", "nvfp4", hashes=hashes), mine("compiled", "int8")]
    page = render([Mine], records)
    assert "| Mine | sm_90 | unchecked | - | - | - | - | - | - | compiled | stale | - | - |" in page
    assert "| stale (ran on H100) |" in page


def test_the_page_gives_a_run_s_size_and_no_count_for_source_read():
    page = render([Mine], [mine("ran", "int4", size="small", passed={"values": 137})])
    assert "| ran (small) |" in page and "137 cases of 1 checks, at size small" in page
    assert "137" not in render([Mine], [mine("source read", "int4", passed={"values": 137})])


def test_a_stored_record_opens():
    record = Record.load(STORED / "evidence_v1.json")
    assert (record.unit, record.label, record.formats) == ("VanillaMoE", "ran", ("mxfp4",))
    assert record.passed == {"values": 3}
    assert record.is_stale(*find_units("VanillaMoE"))


def test_a_stored_record_with_hashes_opens():
    audit(path := STORED / "evidence_v1_hashed.json")
    record = Record.load(path)
    assert (record.size, set(record.hashes)) == ("normal", {"unit", "kit"})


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
    path.write_text(json.dumps(json.loads((STORED / "evidence_v1.json").read_text()) | change))
    with pytest.raises(ValueError, match=f"other.json.*{message}"):
        Record.load(path)
