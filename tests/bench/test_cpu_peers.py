"""vLLM's and ggml's own libraries. The first run downloads and builds them."""

import ctypes.util
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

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
