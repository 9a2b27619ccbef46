"""The GPU script's CUDA branch, at tiny sizes."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from moe_core.testing import check_unit

pytestmark = pytest.mark.stand_in

ROOT = Path(__file__).parents[2]
# Python imports this in each of the script's processes.
SITECUSTOMIZE = """
import sys

if not any("resource_tracker" in word for word in sys.orig_argv):
    import torch
    from tests.stand_in import gpu

    gpu.install()
    torch.cuda._sleep = lambda cycles: None
    # transformers counts integers, which only CUDA's histc takes.
    torch.histc = lambda x, histc=torch.histc, **options: histc(x.float(), **options).to(x.dtype)

    from moe_core.bench import limit, timing
    from moe_core.layer import build

    # Measuring a GPU's limits would take this CPU minutes.
    limit._by_torch = lambda *_: limit.Limit(bytes_per_s=1, flops=1, int8_flops=1, method="none")
    timing._LEAST_PASSES = 1
    build.PROBED_DEVICE_TYPE = None  # probing would take most of the time
"""
# It drops its options, each of which has a value, and runs the rest.
SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n'


@pytest.fixture
def gpu_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    paths = [tmp_path, ROOT, ROOT / "backends", ROOT / "contracts", os.getenv("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    }

    def run(*arguments):
        """The archive's files, by name."""
        command = [sys.executable, ROOT / "scripts/gpu_run.py", "--tiny", "--workers", "1"]
        command += ["--output", tmp_path / "out", "--archive", tmp_path / "run.tgz", *arguments]
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
        with tarfile.open(tmp_path / "run.tgz") as archive:
            return {Path(entry.name).name: archive.extractfile(entry).read() for entry in archive}

    return run


def test_checks_and_benchmarks(gpu_run):
    files = gpu_run()
    checks, benchmarks = json.loads(files["checks.json"]), json.loads(files["benchmarks.json"])
    assert checks["verdicts"]["TritonFusedMoE, core cases"] == "PASSED (1 passed)"
    assert checks["verdicts"]["TritonFusedMoE, tests"] == "PASSED (4 passed)"
    assert checks["records"] == {}
    assert b"start DenseGEMMFusedMoE capture dtype=bf16,tokens=4" in files["checks-1.log"]
    measured = [target["what"] for target in benchmarks["targets"] if target["measured"]]
    assert measured == ["qwen3, 1 tokens, times transformers' best"]
    assert json.loads(files["qwen3-transformers.json"])["settings"]["cuda_graph"]
    assert "prefill" in {t["choice"] for t in json.loads(files["tuning-qwen3.json"])["trials"]}


def test_stress(gpu_run):
    files = gpu_run("--only", "stress")
    assert json.loads(files["stress.json"])["verdicts"] == {
        "compute-sanitizer memcheck": "PASSED (1 passed)",
        "repeated calls": "PASSED (1 passed)",
    }
    assert b"\ncase " in files["stress-1.log"]


def test_the_kit_does_not_say_that_it_ran():
    report = check_unit("DenseGEMMFusedMoE", device="cuda", checks=["returns"])
    assert report.passed and report.label == "interface checked"
