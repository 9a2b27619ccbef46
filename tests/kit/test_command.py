"""`moe-core check` and `moe-core backends`, and the Python calls behind them."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_contracts import (
    MoEEligibility,
    MoEEnvironment,
    MoEImplBase,
    MoERejectReason,
    PlainQuantMethod,
    UnquantizedFormat,
)
from moe_core.cli import main
from moe_core.resolution.resolve import find_units
from moe_core.testing import check_unit, records
from moe_core.testing.case import Case
from moe_core.testing.hashing import source_hashes
from moe_core.testing.records import Record, shipped_records
from moe_core.testing.suite import UnitConformance
from tests.kit.defects.arithmetic import DroppedRepeatedId, SwappedHalves
from tests.kit.sound import Sound, Steps, unlisted

QUICK = {"checks": ["values"], "formats": ["unquantized"], "dtypes": ["fp32"]}
QUICK_FLAGS = "--check values --format unquantized --dtype float32"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(command):
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


@unlisted
class HopperOnly(Steps, MoEImplBase):
    @classmethod
    def can_implement(cls, problem, deployment):
        if deployment.env.sm != 90:
            return MoEEligibility.refuse(MoERejectReason.SM_UNSUPPORTED, "it needs Hopper")
        if problem.hidden_size % 256 or problem.num_experts % 8:
            return MoEEligibility.refuse(MoERejectReason.SHAPE_UNALIGNED, "it needs whole tiles")
        return MoEEligibility.accept()


def test_a_fuzzed_failure_is_shrunk_and_its_command_replays_it(run):
    class Enough(Exception):
        pass

    def stop_at_a_failure(result):
        if result.status == "failed":
            raise Enough(result)

    with pytest.raises(Enough) as found:
        check_unit(
            DroppedRepeatedId, checks=["values"], fuzz_seconds=600, on_result=stop_at_a_failure
        )
    (failure,) = found.value.args
    case = Case.parse(failure.case)
    assert (case.ids, case.tokens, case.top_k, case.format) == ("repeated", 1, 2, "unquantized")

    code, output = run(failure.replay)
    assert code == 1
    assert failure.detail in output
    assert "rule 1" in output
    assert (
        run(failure.replay.replace("defects.arithmetic:DroppedRepeatedId", "sound:Sound"))[0] == 0
    )


def test_a_seed_decides_the_case_and_the_shortest_fuzz_draws_one():
    def drawn(seed):
        (result,) = check_unit(Sound, fuzz_seconds=1e-9, seed=seed, **QUICK).results
        return result.case

    assert drawn(5) == drawn(5) != drawn(6)


def test_json_has_the_device_the_versions_and_every_case(run):
    code, output = run(f"moe-core check vanilla {QUICK_FLAGS} --check capture --json")
    (report,) = json.loads(output)
    assert (code, report["version"], report["unit"], report["passed"]) == (0, 1, "VanillaMoE", True)
    assert report["device"] and "torch" in report["versions"]
    outcomes = [(result["check"], result["status"]) for result in report["results"]]
    assert outcomes == [("values", "passed"), ("capture", "skipped")]
    evidence = report["evidence"]
    assert (evidence["formats"], evidence["passed"]) == (["unquantized"], {"values": 1})


def test_a_whole_run_is_recorded_with_its_size_and_hashes(run, tmp_path):
    code, output = run(f"moe-core check DenseGEMMFusedMoE --size small --json --record {tmp_path}")
    record = Record.load(tmp_path / "DenseGEMMFusedMoE.cpu.ran.json")
    assert (code, record.size, record.formats) == (0, "small", ("unquantized",))
    assert record.claim == f"ran on {json.loads(output)[0]['device']}"
    assert not record.is_stale(*find_units("DenseGEMMFusedMoE"))


@pytest.mark.parametrize(
    "flags", ["--check values", "--format int4", "--dtype bf16", "--case tokens=1", "--fuzz 600"]
)
def test_a_filtered_run_is_refused_a_record_before_it_starts(run, tmp_path, flags):
    message, output = run(f"moe-core check vanilla {flags} --record {tmp_path}")
    assert "--record needs the whole kit" in message
    assert not output and not list(tmp_path.iterdir())


def test_a_filtered_report_makes_no_record_from_python_either():
    with pytest.raises(ValueError, match="cases did not run"):
        Record.of(Sound, check_unit(Sound, size="small", **QUICK), source_hashes(Sound))


def test_what_could_not_run_is_no_pass(run, tmp_path):
    code, output = run(f"moe-core check {__name__}:HopperOnly --record {tmp_path}")
    assert (code, output) == (3, "HopperOnly did not run: it needs Hopper\n")
    assert not list(tmp_path.iterdir())
    assert run("moe-core check VanillaMoE --check capture")[0] == 3


def test_a_kernel_that_kills_the_process_leaves_its_replay_command(tmp_path):
    """And the file in the current folder is checked, not an installed one of its name."""
    source = """
import os
from moe_contracts import MoEImplBase
from tests.kit.sound import Steps

class Mine(Steps, MoEImplBase):
    def run_moe(self, ctx):
        os.abort()
"""
    (installed := tmp_path / "site").mkdir()
    (installed / "mine.py").write_text(source.replace("run_moe", "unused"))
    (tmp_path / "mine.py").write_text(source)
    result = subprocess.run(
        [sys.executable, "-P", "-m", "moe_core", "check", "mine:Mine", *QUICK_FLAGS.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{installed}{os.pathsep}{Path(__file__).parents[2]}"},
        capture_output=True,
        text=True,
    )
    assert "replay: moe-core check mine:Mine --check values --case dtype=fp32" in result.stderr


def test_one_fault_is_described_once_at_the_line_that_called_torch():
    class Transposed(Steps, MoEImplBase):
        def run_moe(self, ctx):
            return torch.nn.functional.softmax(ctx.x, dim=2)

    report = check_unit(Transposed, **QUICK | {"checks": ["values", "ids", "aliasing", "ranks"]})
    assert len(report.failures) > 3
    assert report.describe().count("IndexError at test_command.py") == 1
    assert "1 skipped (it needs --ranks 2 or more)" in report.describe()


def test_a_stand_in_environment_earns_only_interface_checked():
    report = check_unit(HopperOnly, environment=MoEEnvironment(device_type="cuda", sm=90), **QUICK)
    assert (report.evidence.claim, report.architecture) == ("interface checked", "sm_90")
    (case,) = (Case.parse(result.case) for result in report.results)
    assert (case.hidden, case.experts) == (256, 8)


def test_a_unit_that_refuses_varied_scales_on_loading_gets_plain_ones():
    class NeedsEqualScales(PlainQuantMethod):
        def pack(self, canonical):
            if canonical["w1.weight_scale"] != canonical["w3.weight_scale"]:
                raise ValueError("gate and up must share a scale")
            return dict(canonical)

    class Picky(Steps, MoEImplBase):
        def _get_quant_method(self):
            return NeedsEqualScales(self.setup)

    assert check_unit(Picky, **QUICK | {"formats": ["fp8_tensor"]}).passed


def test_a_declared_format_without_cases_is_reported_as_skipped():
    class TernaryFormat(UnquantizedFormat):
        name = "ternary"

    class Ternary(Steps, MoEImplBase):
        capabilities = replace(Steps.capabilities, weight_formats={"unquantized", "ternary"})

    (result,) = check_unit(Ternary, checks=["declarations"]).results
    assert result.status == "skipped"
    assert TernaryFormat.name in result.detail


def test_the_lack_of_a_family_is_pointed_out():
    assert "no family" in check_unit(Sound, checks=["declarations"]).describe()
    assert "no family" not in check_unit("VanillaMoE", checks=["declarations"]).describe()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("Vanila", "unknown moe_backend 'Vanila'"),
        ("no_such_module:Unit", "No module named 'no_such_module'"),
        ("json:Unit", "has no attribute 'Unit'"),
        ("json:JSONDecoder", "not a subclass of MoEImplBase"),
        ("vanilla --check valeus", "unknown check 'valeus'; known: declarations"),
        ("vanilla --format fp5", "unknown format 'fp5'"),
        ("vanilla --dtype fp64", "not fp64"),
        ("vanilla --device cuda:99", "cuda:99"),
        ("vanilla --ranks 1000", "ranks must be from 1 to 16"),
        ("vanilla --case tokens=1", "exactly one check"),
        ("vanilla --check values --case rows=1", "no field 'rows'"),
        ("vanilla --check values --case tokens=many", "tokens takes a whole number"),
        ("vanilla --check values --case format=nvfp4,hidden=17", "divide by 16"),
        ("vanilla --check compile --fuzz 1", "can be fuzzed are values"),
    ],
)
def test_bad_arguments_get_one_message(run, arguments, message):
    assert message in run(f"moe-core check {arguments}")[0]


def test_backends(run):
    code, output = run("moe-core backends --device cpu --json")
    rows = {row["name"]: row for row in json.loads(output)}
    vanilla, marlin = rows["VanillaMoE"], rows["MarlinFusedMoE"]
    assert (code, vanilla["family"], vanilla["available"], vanilla["reason"]) == (
        0,
        "VANILLA",
        True,
        None,
    )
    assert vanilla["evidence"][0]["claim"].startswith("ran on ")
    assert (marlin["available"], marlin["reason"]) == (False, "it runs on cuda, not cpu")
    assert all(name in run("moe-core backends")[1] for name in ("VanillaMoE", "MarlinFusedMoE"))


@pytest.mark.parametrize("is_stale", [False, True])
def test_backends_says_which_evidence_is_stale(run, tmp_path, monkeypatch, is_stale):
    record = next(record for record in shipped_records() if record.unit == "VanillaMoE")
    hashes = source_hashes(*find_units("CpuFusedMoE" if is_stale else "VanillaMoE"))
    replace(record, hashes=hashes).save(tmp_path)
    monkeypatch.setattr(records, "SHIPPED", tmp_path)
    rows = json.loads(run("moe-core backends --device cpu --json")[1])
    assert [e["stale"] for row in rows for e in row["evidence"]] == [is_stale]
    assert ("stale" in run("moe-core backends --device cpu")[1]) == is_stale


def test_the_pytest_base_class_passes_fails_and_skips():
    def conforms(unit, check):
        options = {"formats": ["unquantized"], "dtypes": ["fp32"]}
        type("Suite", (UnitConformance,), {"unit": unit, "options": options})().test_conforms(check)

    conforms(Sound, "values")
    with pytest.raises(pytest.fail.Exception, match="replay: moe-core check"):
        conforms(SwappedHalves, "values")
    with pytest.raises(pytest.skip.Exception, match="it needs a CUDA device"):
        conforms(Sound, "capture")
