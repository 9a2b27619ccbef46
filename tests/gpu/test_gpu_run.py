"""The GPU script's real jobs, which its rehearsal swaps for tiny ones, name things that exist."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from moe_core.bench import BenchSettings
from moe_core.bench.model import open_model, parse_format
from moe_core.resolution.resolve import find_units
from moe_core.testing import check_unit
from moe_core.testing.hashing import source_hashes
from moe_core.testing.records import Record, subject_for
from moe_core.testing.runner import planned_cases

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_run.py"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return runpy.run_path(str(SCRIPT))


@pytest.fixture
def jobs(script, tmp_path):
    every = [*script["checking_jobs"]("cuda", False)]
    every += script["benchmark_jobs"]("cuda", False, tmp_path)
    return lambda function: [job.run for job in every if job.run.func is script[function]]


def test_the_jobs_together_have_every_case_of_the_kit(script, jobs):
    assert jobs("run_kit") and not any(run.keywords for run in jobs("run_kit"))
    plan = planned_cases(subject_for(*find_units("TritonFusedMoE"), "sm_90"))
    needed = {script["part_of"](check.name, case) for check, case in plan}
    assert sorted(run.args[0] for run in jobs("run_part")) == sorted(needed)


def test_reports_earn_a_record_only_if_together_they_cover_the_kit(script, tmp_path, capsys):
    (unit,) = find_units("DenseGEMMFusedMoE")
    whole = check_unit(unit, size="small")
    halves = [replace(whole, results=whole.results[start::2]) for start in (0, 1)]
    hashes = {unit.__name__: source_hashes(unit)}
    script["save_evidence"]([halves[0], halves[0]], hashes, tmp_path)
    assert "no record for DenseGEMMFusedMoE" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    script["save_evidence"](halves, hashes, tmp_path)
    (record,) = map(Record.load, tmp_path.iterdir())
    assert record.passed == whole.evidence.passed and not record.is_stale(unit)


def test_every_selection_of_tests_names_one(jobs):
    for run in jobs("run_tests"):
        file, _, selection = run.args
        source = (SCRIPT.parents[1] / file).read_text()
        names = [line for line in source.splitlines() if line.startswith("def test_")]
        assert any(selection.removeprefix("not ") in name for name in names), run.args


def test_every_benchmark_has_valid_settings(jobs):
    assert len(jobs("run_bench")) == 16
    for run in jobs("run_bench"):
        settings = BenchSettings(**run.keywords)
        open_model(settings.model, None, torch.bfloat16, torch.device("cpu"), dummy=True)
        for name in settings.formats or ():
            parse_format(name)


def test_it_starts_without_pydantic():
    code = f"import runpy, sys; sys.modules['pydantic'] = None; runpy.run_path({str(SCRIPT)!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
