"""Every family, against transformers' own modules in fp32."""

import pytest
import torch
from safetensors.torch import load_file

import moe_core.hf
from moe_core import ConfigurableMoE
from moe_core.checkpoint import load_moe_block
from tests.checkpoint import tiny
from tests.checkpoint.tiny import describe_model

CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def moe_layers(model):
    return [module for module in model.modules() if isinstance(module, ConfigurableMoE)]


@pytest.mark.parametrize("original_layout", [True, False], ids=["as released", "as in memory"])
@pytest.mark.parametrize("case", tiny.CASES)
def test_a_saved_model_gives_transformers_results(case, original_layout, tmp_path):
    reference, ids, x = tiny.build(case), tiny.token_ids(), tiny.tokens(2, 12, 32)
    reference.save_pretrained(tmp_path, save_original_format=original_layout)

    model = moe_core.hf.load_model(tmp_path)
    assert type(model) is type(reference)
    torch.testing.assert_close(model(ids).logits, reference(ids).logits, **CLOSE)

    indices = describe_model(tmp_path).layer_indices
    assert [layer.layer_idx for layer in moe_layers(model)] == list(indices)
    for layer_idx in indices:
        expected = tiny.block_output(reference, layer_idx, x, ids)
        torch.testing.assert_close(load_moe_block(tmp_path, layer_idx)(x, ids), expected, **CLOSE)


@pytest.mark.parametrize("case", tiny.CASES)
def test_a_converted_model_gives_the_same_logits_and_saves_the_same_files(case, tmp_path):
    model, ids = tiny.build(case), tiny.token_ids()
    expected = model(ids).logits
    model.save_pretrained(tmp_path / "before")

    assert moe_core.hf.convert(model) is model
    assert moe_layers(model)
    torch.testing.assert_close(model(ids).logits, expected, **CLOSE)

    model.save_pretrained(tmp_path / "after")
    before, after = (
        load_file(tmp_path / name / "model.safetensors") for name in ("before", "after")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "key", "other"),
    [
        ("phimoe", "router_jitter_noise", 0.01),
        ("qwen2_moe", "norm_topk_prob", True),
        ("qwen3_moe", "norm_topk_prob", False),
        ("olmoe", "norm_topk_prob", True),
        ("olmoe", "num_experts_per_tok", 2),
        ("deepseek_v2", "topk_method", "greedy"),
        ("deepseek_v2", "routed_scaling_factor", 1.0),
        ("deepseek_v3", "topk_group", 3),
        ("deepseek_v3", "n_group", 2),
        ("deepseek_v3", "routed_scaling_factor", 2.5),
        ("glm4_moe", "norm_topk_prob", True),
        ("deepseek_v4", "swiglu_limit", 10.0),
        ("deepseek_v4", "routed_scaling_factor", 1.5),
        ("gpt_oss", "swiglu_limit", 7.0),
        ("gpt_oss", "swiglu_alpha", 1.702),
        ("granitemoeshared", "hidden_act", "gelu_pytorch_tanh"),
        ("nemotron_h", "mlp_hidden_act", "relu"),
        ("hunyuan_v1_moe", "moe_topk", [3, 2]),
        ("ernie4_5_moe", "moe_norm_min", 1e-12),
        ("laguna", "moe_router_logit_softcapping", 0.0),
        ("laguna", "moe_routed_scaling_factor", 1.0),
        ("gemma4_text", "hidden_activation", "gelu"),
        ("gemma4_text", "rms_norm_eps", 0.01),
    ],
)
def test_a_wrong_option_would_be_noticed(case, key, other, tmp_path):
    reference, ids, x = tiny.build(case), tiny.token_ids(), tiny.tokens(2, 12, 32)
    reference.save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, **{key: other})
    y = load_moe_block(tmp_path, 1)(x, ids)
    assert not torch.allclose(y, tiny.block_output(reference, 1, x, ids), **CLOSE)


@pytest.mark.parametrize("spelling", [{"norm_topk_prob": None}, {}], ids=["null", "left out"])
def test_a_null_option_is_off_and_an_absent_one_has_its_default(spelling, tmp_path):
    reference, x = tiny.build("deepseek_v3", **spelling), tiny.tokens(2, 12, 32)
    reference.save_pretrained(tmp_path)
    if not spelling:
        tiny.edit_config(tmp_path, norm_topk_prob=None)
    expected = tiny.block_output(reference, 1, x)
    torch.testing.assert_close(load_moe_block(tmp_path, 1)(x), expected, **CLOSE)
