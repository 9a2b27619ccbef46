"""Every way in under autocast: routers stay fp32, and the experts compute in their own dtype."""

import pytest
import torch

from moe_core import load_moe_block
from moe_core.hf import convert, load_model
from tests.checkpoint import tiny

WAYS_IN = {
    "plug-in": lambda model, folder, dtype: convert(model.to(dtype), pack=False),
    "convert": lambda model, folder, dtype: convert(model.to(dtype)),
    "load_model": lambda model, folder, dtype: load_model(folder, dtype),
}
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.float32])


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_model(way_in, dtype, tmp_path):
    reference = tiny.build("mixtral")
    reference.save_pretrained(tmp_path)
    x = tiny.tokens(24, 32).bfloat16()
    ids, weights = tiny.tokens(24, 4).argsort()[:, :2], tiny.tokens(24, 2).abs()
    model = WAYS_IN[way_in](reference, tmp_path, dtype)
    block = model.model.layers[0].mlp
    expected, routed = block.experts(x.to(dtype), ids, weights), block.gate(x.to(dtype))
    with autocast():
        torch.testing.assert_close(block.experts(x, ids, weights), expected.bfloat16())
        assert torch.equal(block.experts(x.to(dtype), ids, weights), expected)
        assert tiny.block_output(model, 0, x[None].to(dtype)).dtype == dtype
        if way_in != "plug-in":  # which leaves the router to transformers
            assert routed[0].dtype == torch.float32
            torch.testing.assert_close(block.gate(x), routed, rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("case", ["mixtral", "gpt_oss"])
def test_loading_and_saving(case, dtype, tmp_path):
    tiny.build(case).save_pretrained(tmp_path)
    expected = load_model(tmp_path, dtype).state_dict()
    with autocast():
        model = load_model(tmp_path, dtype)
        model.load_state_dict(model.state_dict())
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 24])
def test_a_block(dtype, tokens, tmp_path):
    tiny.build("qwen2_moe").save_pretrained(tmp_path)
    x = tiny.tokens(tokens, 32).to(dtype)
    with autocast():
        block = load_moe_block(tmp_path, 1, dtype)
        y, shared = block(x), block.shared_expert(x)
    assert shared.dtype == torch.bfloat16  # its layers are torch's, and follow autocast
    assert torch.equal(y, (block.experts(x, block.router(x)) + shared).to(dtype))
