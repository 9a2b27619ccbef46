"""The real model on two ranks, against transformers on one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from moe_core import ModelConfig
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig, plan_placement
from moe_core.eplb.loads_file import read_loads
from moe_core.hf import load_model
from moe_core.testing.ranks import RankPool
from tests.eplb import support as s

pytestmark = pytest.mark.granite
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]
PROMPTS = ["The capital of France is", "def fibonacci(n):"]


@torch.inference_mode()
def greedy(model, prompt, between=lambda: None):
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(prompt, return_tensors="pt").input_ids
    tokens, cache = [], None
    for _ in range(12):
        output = model(ids, past_key_values=cache)
        ids, cache = output.logits[:, -1:].argmax(dim=-1), output.past_key_values
        tokens.append(ids.item())
        between()
    return tokens


@pytest.fixture(scope="module")
def expected():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    return [greedy(model, prompt) for prompt in PROMPTS]


def _generate_while_moving():
    balancing = MoeLoadBalancerConfig(34, layer_updates_per_iter=6)
    config = ModelConfig(mapping=s.mapping(dp=False), moe_load_balancer=balancing)
    model = load_model(GRANITE, torch.float32, "cpu", config)
    # Without the present placement to stay near, every plan moves about half of the experts.
    with MoeLoadBalancer(model, policy=lambda *sizes, current: plan_placement(*sizes)) as balancer:
        tokens = [greedy(model, prompt, balancer.step) for prompt in PROMPTS]
        return tokens, balancer.report()


def test_the_fp32_tokens_are_the_same_while_experts_move(expected):
    with RankPool(2) as pool:
        for tokens, report in pool.run(_generate_while_moving):
            assert tokens == expected
            assert report.layer_updates >= 6 and report.experts_moved > 50
            assert not report.failed_rounds
            print(report.layer_updates, report.experts_moved, report.bytes_moved)


def test_the_operators_example(expected, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "examples/operator/run.sh", tmp_path, ROOT / "LICENSE", __file__]
    printed = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    mean = next(line.split() for line in printed.splitlines() if line.split()[:1] == ["mean"])
    assert float(mean[1]) < 0.97 and float(mean[2]) > 0.99
    assert read_loads(tmp_path / "loads.safetensors").counts[-1].sum(axis=1).tolist() == [2048] * 24
    generated = json.loads((tmp_path / "generated.json").read_text())
    assert generated["token_ids"] == expected[0]
    assert generated["expert_bytes"] == [24 * 17 * 3 * 512 * 1024 * 4] * 2

    planned = ModelConfig.from_yaml(tmp_path / "moe.yaml").moe_load_balancer
    for file in (tmp_path / "placement.yaml", tmp_path / "moe.yaml"):
        text = file.read_text().replace(": 34", ': "34"').replace("  7:", "  '7':")
        file.write_bytes(("\ufeff# edited\n" + text).replace("\n", "\r\n").encode())
    assert ModelConfig.from_yaml(tmp_path / "moe.yaml").moe_load_balancer == planned
