"""vLLM's, ggml's and KTransformers' own libraries. The first run downloads and builds them."""

import ctypes.util
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from moe_core.bench.timing import Timer
from tests.bench.small import AS_PUBLISHED
from tests.checkpoint import tiny

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the peers are fetched for x86-64"),
]


@pytest.fixture(scope="module")
def libraries():
    config = ROOT / "build" / "peers" / "peers.yaml"
    if not config.exists():
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        script = ROOT / "scripts" / "get_cpu_peers.sh"
        subprocess.run([script, config.parent], check=True, env=os.environ | path)
    return yaml.safe_load(config.read_text())


@pytest.fixture(params=["mixtral", "gpt_oss", "one expert a token"])
def model(request, tmp_path):
    if request.param not in tiny.CASES:
        return "E=3,K=1,H=96,I=32"
    tiny.build(request.param, hidden_size=64, intermediate_size=32, **AS_PUBLISHED).save_pretrained(
        tmp_path
    )
    return str(tmp_path)


def test_ggml_agrees_with_the_reference(bench, libraries, model):
    formats = "unquantized,int8,int4,mxfp4"
    report = bench(
        model=model, tokens=(1, 33), formats=formats, peers="ggml,ggml_repacked", **libraries
    )
    assert not report.failed
    ran = {(row.candidate, row.format) for row in report.rows if row.is_peer}
    assert ran >= {("ggml", name) for name in ("bf16", "q8_0", "q4_0", "mxfp4")}
    assert ("ggml_repacked", "q4_0") in ran


@pytest.mark.skipif(not ctypes.util.find_library("numa"), reason="vLLM's library needs libnuma")
def test_vllm_agrees_with_the_reference(bench, libraries, model):
    report = bench(model=model, tokens=(1, 33), peers="vllm", **libraries)
    assert not report.failed
    assert [row.tokens for row in report.rows if row.candidate == "vllm"] == [1, 33]


@pytest.fixture
def kt_library(libraries):
    if "kt_library" not in libraries:
        pytest.skip("peers.yaml has no kt_library: there is no wheel, or the file is older")
    return libraries["kt_library"]


def test_kt_kernel_agrees_with_the_reference(bench, kt_library, model):
    report = bench(model=model, tokens=(1, 33), peers="kt_kernel", kt_library=kt_library)
    assert not report.failed
    config = Path(model, "config.json")
    if config.exists() and "gpt_oss" in config.read_text():
        assert "without biases" in report.skipped["kt_kernel"]
    else:
        assert [row.tokens for row in report.rows if row.candidate == "kt_kernel"] == [1, 33]


def test_kt_kernel_is_idle_while_others_are_timed(bench, kt_library, monkeypatch):
    timed, busy = Timer._seconds, []

    def watched(self, measurement):
        if not measurement.candidate.is_peer:
            before = time.process_time()
            time.sleep(0.03)
            busy.append(time.process_time() - before)
        return timed(self, measurement)

    monkeypatch.setattr(Timer, "_seconds", watched)
    sizes = {"model": "E=4,K=2,H=64,I=32", "tokens": (1,), "threads": 1, "run_times": 3}
    report = bench(**sizes, peers="kt_kernel", kt_library=kt_library)
    assert "kt_kernel" in {row.candidate for row in report.rows}
    assert max(busy[1:]) < 0.005


def test_kt_kernel_prints_nothing_into_the_json(kt_library, tmp_path):
    config = tmp_path / "peers.yaml"
    config.write_text(yaml.safe_dump({"kt_library": kt_library, "peers": "kt_kernel"}))
    command = [sys.executable, "-m", "moe_core", "bench", "E=4,K=2,H=64,I=32", "--config", config]
    flags = ["--tokens", "1", "--threads", "1", "--run-times", "1", "--device", "cpu", "--json"]
    printed = subprocess.run([*command, *flags], check=True, capture_output=True).stdout
    assert "kt_kernel" in {row["candidate"] for row in json.loads(printed)["rows"]}
