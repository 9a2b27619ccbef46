"""A GGUF file's settings are followed or refused, alone and under a config.json."""

import json
import warnings

import gguf
import numpy as np
import pytest
import torch

from moe_core.checkpoint.files import ModelFiles
from moe_core.dense.packed_weight import PackedWeight
from moe_core.hf import load_model
from tests.gguf import writing
from tests.gguf.writing import SIZE, assert_same_logits
from tests.hf.test_generate import generate

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
OWN_KEYS = {
    "glm4moe": {"rope.dimension_count": 32},
    "deepseek2": {"rope.dimension_count": 32, "attention.kv_lora_rank": 32}
    | {"attention.key_length": 64, "attention.value_length": 64},
    "qwen35moe": {"rope.dimension_count": 32, "rope.dimension_sections": [6, 5, 5, 0]}
    | {"ssm.time_step_rank": 2, "ssm.conv_kernel": 4, "ssm.state_size": 128}
    | {"ssm.group_count": 1, "ssm.inner_size": 256},
}


@pytest.fixture
def files(qwen3, tmp_path):
    def write(keys=None, published=None, architecture="qwen3moe", tensors=None):
        usual = {key.removeprefix("qwen3moe."): value for key, value in writing.metadata().items()}
        own = usual | OWN_KEYS.get(architecture, {}) | (keys or {})
        changes = {f"{architecture}.{k}": v for k, v in own.items() if "tokenizer" not in k}
        writing.write(tmp_path / "t.gguf", qwen3[0] | (tensors or {}), changes, architecture)
        if published is not None:
            (tmp_path / "config.json").write_text(json.dumps(published))
        return ModelFiles(tmp_path, gguf_file="t.gguf")

    return write


@pytest.mark.parametrize(
    ("keys", "published", "expected", "warning"),
    [
        ({"rope.scale_linear": 2.0}, None, PLAIN | {"rope_type": "linear", "factor": 2.0}, ""),
        ({"rope.dimension_count": 64, "rope.scaling.attn_factor": 1.0}, None, PLAIN, ""),
        (YARN_KEYS, None, YARN, ""),
        ({}, {"rope_scaling": None}, PLAIN, ""),
        ({}, {"rope_theta": 7}, PLAIN | {"rope_theta": 7}, "7 in config.json and 500.0 in"),
        (YARN_KEYS, {"rope_theta": 500, "rope_scaling": None}, YARN, "'yarn' is used"),
        (YARN_KEYS, {"rope_parameters": PLAIN}, PLAIN, "'default' is used"),
        (YARN_KEYS, {"rope_scaling": {"type": "yarn", "factor": 4}}, YARN, ""),
    ],
)
def test_rope(files, keys, published, expected, warning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert files(keys, published).config().values["rope_parameters"] == expected
    assert [warning in str(one.message) for one in caught] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("qwen3moe", "rope.dimension_count", 32),
        ("qwen3moe", "rope.scaling.attn_factor", 2.0),
        ("qwen3moe", "expert_gating_func", 2),
        ("glm4moe", "expert_gating_func", 1),
        ("deepseek2", "expert_gating_func", 4),
    ],
)
def test_what_the_model_cannot_follow_is_refused(files, architecture, key, value):
    with pytest.raises(ValueError, match=f"{key} is {value:g}, and"):
        files({key: value}, architecture=architecture)


def test_deepseek_v3_takes_only_sigmoid(files):
    bias = {"blk.0.exp_probs_b.bias": (np.ones(4, np.float32), "F32")}
    config = files({"expert_gating_func": 2}, None, "deepseek2", bias).config()
    assert config.text("model_type") == "deepseek_v3"
    with pytest.raises(ValueError, match="expert_gating_func is 1"):
        files({"expert_gating_func": 1}, None, "deepseek2", bias)


@pytest.mark.parametrize(
    ("published", "message"),
    [
        ({"model_type": "llama", "rms_norm_eps": 0.1}, "'llama', but .* holds a qwen3_moe"),
        ({"model_type": "llava", "text_config": {"rms_norm_eps": 0.1}}, "'llava', but"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is 1, but .* has 2 layers"),
    ],
)
def test_the_config_of_another_model_is_refused(files, published, message):
    with pytest.raises(ValueError, match=message):
        files(published=published).config()


def test_a_stub_and_a_multimodal_config_are_taken(files):
    assert files(published={"model_type": "llama"}).config().text("model_type") == "qwen3_moe"
    published = {"model_type": "qwen3_5_moe", "text_config": {"eos_token_id": 5}}
    assert files(None, published, "qwen35moe").config().values["eos_token_id"] == [5, 0]


@pytest.mark.filterwarnings("error")
def test_expanding_ssm_out_gives_its_cost(files):
    def warn(kind):
        tensors = {"blk.0.ssm_out.weight": (writing.random_blocks(kind, (4096, SIZE)), kind)}
        files(None, None, "qwen35moe", tensors).gguf.warn_of_expanded_linears()

    warn("Q8_0")
    with pytest.warns(UserWarning, match=r"ssm_out .* 0.6 MiB become 2.0 MiB"):
        warn("Q4_K")


def test_fused_queries_keys_and_values_stay_packed(tmp_path):
    tensors, expected = writing.qwen3({"": "Q4_K"})
    rows = np.concatenate([tensors.pop(f"blk.0.attn_{name}.weight")[0] for name in "qkv"])
    path = writing.write(tmp_path / "t.gguf", tensors | {"blk.0.attn_qkv.weight": (rows, "Q4_K")})
    model = load_model(path, torch.float32)
    assert_same_logits(model, expected)
    assert isinstance(model.model.layers[0].self_attn.k_proj.weight, PackedWeight)


def test_int8_activations_need_packed_weights(qwen3, tmp_path):
    tensors = {
        name: (gguf.dequantize(data, writing.Type[kind]).astype(np.float16), "F16")
        for name, (data, kind) in qwen3[0].items()
    }
    path = writing.write(tmp_path / "t.gguf", tensors)
    with pytest.raises(ValueError, match="need quantized experts"):
        generate(path, "--int8-activations")
    options = "--int8-activations", "--quantize", "int8", "--json"
    assert "int8 activations" in generate(path, *options).stdout


@pytest.mark.parametrize("name", ["nope.gguf", "models/nope.gguf"])
def test_a_mistyped_file_is_no_hub_name(name):
    with pytest.raises(FileNotFoundError, match="there is no such file"):
        load_model(name, local_files_only=True)
