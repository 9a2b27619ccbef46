"""The GPU script's real jobs, which its rehearsal swaps for tiny ones, name things that exist."""

import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_core.bench import BenchSettings
from moe_core.bench.model import open_model, parse_format
from moe_core.testing import check_unit
from moe_core.testing.checks import CHECKS

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_run.py"


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    script = runpy.run_path(str(SCRIPT))
    every = [*script["checking_jobs"]("cuda", False)]
    every += script["benchmark_jobs"]("cuda", False, tmp_path)
    return lambda function: [job.run for job in every if job.run.func is script[function]]


def test_the_triton_unit_gets_every_check(jobs):
    asked = set()
    for run in jobs("run_kit"):
        unit, device = run.args
        inspect.signature(check_unit).bind(unit, device=device, **run.keywords)
        if unit == "TritonFusedMoE":
            asked |= set(run.keywords["checks"])
    assert asked == set(CHECKS)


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
