"""The block, the loader, `convert` and the plug-in, against transformers' eager model."""

import copy

import pytest
import torch

import moe_core.hf
from moe_core import ModelConfig
from moe_core.checkpoint import load_moe_block
from moe_core.eplb.layers import layers_of
from moe_core.layer import borrowed
from tests.checkpoint import tiny
from tests.stand_in import gpu
from tests.stand_in.support import captured

pytestmark = pytest.mark.stand_in
GPU = "cuda:1"
UNPROBED = ModelConfig(probe_backends=False)
# Between them: biases, hashing, a shared expert, norms, a latent size, and each fused layout.
CASES = ["deepseek_v3", "deepseek_v4", "gpt_oss", "llama4_text", "gemma4_text", "nemotron_h+latent"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=2e-5)


def launches(log):
    return {name for name in log.operations if name.startswith("triton")}


@pytest.mark.parametrize("case", CASES)
def test_each_way_in_gives_transformers_logits(case, tmp_path):
    reference, ids = tiny.build(case), tiny.token_ids(2)[:1]
    reference.save_pretrained(tmp_path)
    models = [
        moe_core.hf.load_model(tmp_path, device=GPU, model_config=UNPROBED),
        moe_core.hf.convert(copy.deepcopy(reference).to(GPU), UNPROBED),
        moe_core.hf.convert(copy.deepcopy(reference), UNPROBED).to(GPU),
    ]
    if case != "llama4_text":  # it never calls a plug-in
        models.append(moe_core.hf.convert(copy.deepcopy(reference).to(GPU), UNPROBED, pack=False))
    for model in models:
        with gpu.recording() as log:
            logits = model(ids.to(GPU)).logits
        assert_close(logits, reference(ids).logits)
        assert launches(log)
        assert not [wait for wait in log.waits if " at moe_" in wait]


@pytest.mark.parametrize("case", CASES)
def test_a_block_can_be_captured_with_its_side_stream(case, tmp_path):
    reference, ids, x = tiny.build(case), tiny.token_ids(2)[:1], tiny.tokens(1, 2, 32)
    reference.save_pretrained(tmp_path)
    block = load_moe_block(tmp_path, 1, device=GPU, model_config=UNPROBED)
    inputs = x.to(GPU), ids.to(GPU)
    assert_close(block(*inputs), tiny.block_output(reference, 1, x, ids))
    graph, y = captured(lambda: block(*inputs))
    inputs[0].neg_()
    graph.replay()
    assert_close(y, tiny.block_output(reference, 1, -x, ids))


def test_a_model_generates_and_saves_from_a_gpu(tmp_path):
    reference, ids = tiny.build("mixtral"), tiny.token_ids(3)[:1]
    reference.save_pretrained(tmp_path / "before")
    model = moe_core.hf.load_model(tmp_path / "before", device=GPU, model_config=UNPROBED)
    expected = reference.generate(ids, max_new_tokens=3)
    assert model.generate(ids.to(GPU), max_new_tokens=3).tolist() == expected.tolist()
    model.save_pretrained(tmp_path / "after")
    again = type(reference).from_pretrained(tmp_path / "after")
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("quantize", ["int8", "int4", "fp8", "mxfp4", "nvfp4"])
def test_quantizing_on_loading_gives_what_it_does_on_the_cpu(quantize, tmp_path):
    tiny.build("mixtral", intermediate_size=32, num_hidden_layers=1).save_pretrained(tmp_path)
    ids, vanilla = tiny.token_ids(3), ModelConfig(moe_backend="VANILLA")
    expected = moe_core.hf.load_model(tmp_path, None, "cpu", vanilla, quantize)(ids).logits
    model = moe_core.hf.load_model(tmp_path, None, GPU, UNPROBED, quantize)
    assert layers_of(model)[0].resolution.winner == "TritonFusedMoE"
    assert_close(model(ids.to(GPU)).logits, expected)


@pytest.mark.parametrize("probes", [True, False])
def test_a_plug_in_first_called_in_a_capture_keeps_its_unit(probes):
    borrowed._pipeline_for.cache_clear()
    reference, x = tiny.build("mixtral"), tiny.tokens(1, 3, 32)
    config = ModelConfig(probe_backends=probes)
    model, given = moe_core.hf.convert(copy.deepcopy(reference), config, pack=False), x.to(GPU)
    block = tiny.decoder_layers(model.to(GPU))[0].mlp
    if probes:
        with pytest.raises(RuntimeError, match="Make one call before capturing"):
            captured(lambda: block(given))
        block(given)
    with gpu.recording() as log:
        graph, y = captured(lambda: block(given))
    graph.replay()
    assert launches(log)
    assert_close(y, tiny.block_output(reference, 0, x))
