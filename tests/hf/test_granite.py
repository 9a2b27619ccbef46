"""The real model, against transformers."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.files import ModelFiles
from moe_core.hf import load_model
from tests.hf.compressed_granite import GRANITE, SCHEMES, continuation, write_compressed

pytestmark = pytest.mark.granite
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Permission is hereby granted,"]
NEW_TOKENS = 12


def greedy(model, prompt):
    ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(prompt, return_tensors="pt").input_ids
    output = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
    return output[0, ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
@torch.no_grad()
def reference():
    """Transformers' fp32 tokens; and for each block an input, its fp32 and its bf16 output."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )
    blocks, seen = [layer.block_sparse_moe for layer in model.model.layers], {}
    for block in blocks:
        block.register_forward_pre_hook(lambda m, args: seen.setdefault(id(m), []).append(args[0]))
    tokens, cases = [greedy(model, prompt) for prompt in PROMPTS], []
    for block in blocks:
        x = torch.cat(seen[id(block)], dim=1).bfloat16()
        cases.append((x, block(x.float()), copy.deepcopy(block).bfloat16()(x)))
    return SimpleNamespace(tokens=tokens, blocks=cases)


def test_fp32_greedy_tokens_equal_transformers(reference):
    model = load_model(GRANITE, torch.float32)
    assert [greedy(model, prompt) for prompt in PROMPTS] == reference.tokens


@torch.no_grad()
def test_no_bf16_block_errs_more_than_transformers_own(reference):
    layers = load_model(GRANITE).model.layers
    for layer_idx, (x, exact, theirs) in enumerate(reference.blocks):
        for block in (layers[layer_idx].block_sparse_moe, load_moe_block(GRANITE, layer_idx)):
            error, their_error = block(x) - exact, theirs - exact
            assert error.norm() <= their_error.norm()
            assert error.abs().max() <= their_error.abs().max()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_peaks_within_a_quarter_above_the_checkpoint():
    # VmHWM, because a child inherits its parent's ru_maxrss.
    code = f"""
import re, moe_core.hf
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
imports = peak()
moe_core.hf.load_model({GRANITE!r})
print(peak() - imports)
"""
    size = ModelFiles(GRANITE).find("model.safetensors").stat().st_size
    assert 0.9 * size < int(subprocess.check_output([sys.executable, "-c", code])) <= 1.25 * size


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_quantizing_it_holds_little_memory_and_reopens_with_the_same_logits():
    script = Path(__file__).parents[2] / "scripts" / "measure_saving.py"
    options = ["--formats", "int4", "--rounds", "1"]
    row = json.loads(subprocess.check_output([sys.executable, script, *options]))
    assert row["same_logits"]
    assert row["quantize_peak_mib"] < 500


def test_two_ranks_give_the_fp32_tokens_and_hold_half_of_the_experts_each(reference):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--nproc-per-node", "2", "-m", "moe_core", "generate", GRANITE, PROMPTS[0]]
    command += ["--raw", "--json", "--dtype", "float32", "--device", "cpu"]
    report = json.loads(subprocess.check_output([*command, "--max-new-tokens", str(NEW_TOKENS)]))
    assert report["token_ids"] == reference.tokens[0]
    assert report["expert_bytes"] == [24 * 16 * 3 * 512 * 1024 * 4] * 2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_checkpoints_generate_sensible_text(scheme, tmp_path):
    """Two layers of it, for speed. `python -m tests.hf.compressed_granite` does them all."""
    write_compressed(tmp_path, SCHEMES[scheme], layers=(0, 12))
    model = load_model(tmp_path)
    experts = model.model.layers[12].block_sparse_moe.experts.layer
    assert experts.problem.weight_format.name == scheme
    assert "Paris" in continuation(model)
