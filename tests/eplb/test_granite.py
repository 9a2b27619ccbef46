"""The real model on two ranks, against transformers on one."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from moe_core import ModelConfig
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.eplb.layers import layers_of
from moe_core.eplb.loads_file import read_loads
from moe_core.hf import load_model
from moe_core.testing.ranks import RankPool
from tests.eplb import support as s

pytestmark = pytest.mark.granite
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parents[2]
PROMPT = "The capital of France is"


def greedy(model, between=lambda: None):
    def after_each_forward(ids, scores):
        between()
        return scores

    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(PROMPT, return_tensors="pt").input_ids
    options = {"max_new_tokens": 12, "do_sample": False, "logits_processor": [after_each_forward]}
    return model.generate(ids, **options)[0, ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
def expected():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    return greedy(model)


def _generate_while_moving():
    balancing = MoeLoadBalancerConfig(34, layer_updates_per_iter=6)
    config = ModelConfig(mapping=s.mapping(dp=False), moe_load_balancer=balancing)
    model = load_model(GRANITE, torch.float32, "cpu", config)
    layers, steps = layers_of(model), itertools.count(1)

    def step():
        balancer.step()
        # Besides the balancer's own moves, shift the slots of every layer once, six at a time.
        if (done := next(steps)) % 2 == 0 and done <= 8:
            chosen = range(3 * done - 6, 3 * done)
            balancer.apply_placement({i: torch.tensor(layers[i].placement).roll(4) for i in chosen})

    with MoeLoadBalancer(model) as balancer:
        return greedy(model, step), balancer.report()


def test_the_fp32_tokens_are_the_same_while_experts_move(expected):
    with RankPool(2) as pool:
        for tokens, report in pool.run(_generate_while_moving):
            assert tokens == expected
            assert report.layer_updates >= 24 and report.experts_moved >= 24 * 4
            assert not report.failed_rounds


def test_the_operators_example(expected, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "examples/operator/run.sh", tmp_path, ROOT / "LICENSE", __file__]
    printed = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    mean = next(line.split() for line in printed.splitlines() if line.split()[:1] == ["mean"])
    assert float(mean[1]) < 0.97 and float(mean[2]) > 0.99
    assert read_loads(tmp_path / "loads.safetensors").counts[-1].sum(axis=1).tolist() == [2048] * 24
    generated = json.loads((tmp_path / "generated.json").read_text())
    assert generated["token_ids"] == expected
    assert generated["expert_bytes"] == [24 * 17 * 3 * 512 * 1024 * 4] * 2

    edited = (tmp_path / "edited.yaml").read_bytes()
    assert edited.startswith(b"\xef\xbb\xbf") and b'num_slots: "34"\r\n' in edited
    planned = MoeLoadBalancerConfig.from_yaml(tmp_path / "placement.yaml")
    assert ModelConfig.from_yaml(tmp_path / "moe.yaml").moe_load_balancer == planned
