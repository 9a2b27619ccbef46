"""Names and conventions in which the writers of one format differ."""

import json
import time

import pytest
import torch
from compressed_tensors.transform import (
    TransformArgs,
    TransformConfig,
    TransformScheme,
    apply_transform_config,
)
from safetensors.torch import load_file

from moe_core.checkpoint import load_moe_block
from moe_core.dialects.cache_scales import is_cache_scale
from tests.checkpoint import tiny, writers
from tests.checkpoint.test_dialects import (
    assert_close,
    assert_experts_hold,
    formats_by_layer,
    quantize_experts,
    quantize_fused,
)
from tests.checkpoint.tiny import describe_model
from tests.checkpoint.writers import DIALECTS, is_routed, quantize_folder

AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}


def described_formats(folder):
    description = describe_model(folder)
    return [description.problem(i).weight_format.name for i in description.layer_indices]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("label", "offset"), [("gptq", 0), ("gptq_v2", 1)])
def test_symmetric_zero_points_may_be_stored_against_their_label(label, offset, bits, qwen):
    dialect = writers.gptq(bits=bits, offset=offset)
    config = dialect.config | {"checkpoint_format": label}
    assert_experts_hold(
        qwen, quantize_folder(qwen, config, lambda m: is_routed(m) and dialect.write)
    )


@pytest.mark.parametrize("name", ["gptq", "awq", "modelopt nvfp4"])
def test_an_expert_that_calibration_never_reached_stays_as_it_is(name, qwen):
    dialect, decoded = DIALECTS[name], load_file(qwen / "model.safetensors")
    decoded |= quantize_folder(
        qwen, dialect.config, lambda m: is_routed(m) and "experts.1." not in m and dialect.write
    )
    with pytest.warns(UserWarning, match="and unquantized"):
        assert_experts_hold(qwen, decoded)


def test_compressed_tensors_ignores_a_module_without_its_children(qwen):
    decoded, config = quantize_experts(qwen, "ct int4"), DIALECTS["ct int4"].config
    tiny.edit_config(qwen, quantization_config=config | {"ignore": ["model.layers.1.mlp.experts"]})
    assert_experts_hold(qwen, decoded)
    assert described_formats(qwen) == ["int4", "int4"]

    ignore = ["model.layers.1.mlp.experts.0.down_proj"]
    tiny.edit_config(qwen, quantization_config=config | {"ignore": ignore})
    with pytest.raises(ValueError, match=r"experts\.0\.down_proj.*excludes it"):
        load_moe_block(qwen, 1)


def test_an_ignored_container_counts_where_it_is_the_target(qwen):
    config = DIALECTS["ct int4"].config
    group = config["config_groups"]["group_0"] | {"targets": ["Qwen2MoeExperts"]}
    changes = {"config_groups": {"group_0": group}, "ignore": ["model.layers.1.mlp.experts"]}
    tiny.edit_config(qwen, quantization_config=config | changes)
    assert described_formats(qwen) == ["int4", "unquantized"]


@pytest.mark.parametrize("name", ["ct int4", "ct int4 asymmetric", "ct nvfp4"])
def test_packed_tensors_may_be_named_after_the_fused_parameter(name, tmp_path):
    model, x = tiny.build("gemma4_text", moe_intermediate_size=32), tiny.tokens(2, 5, 32)
    model.save_pretrained(tmp_path)
    decoded = quantize_fused(
        tmp_path,
        DIALECTS[name],
        transposed=False,
        rename=lambda key, suffix: key + suffix.removeprefix("weight"),
    )
    assert "model.layers.1.experts.down_proj_packed" in load_file(tmp_path / "model.safetensors")
    model.load_state_dict(decoded, strict=False)
    assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))


def test_gemma4_experts_may_lie_under_moe(tmp_path):
    model, x = tiny.build("gemma4_text"), tiny.tokens(2, 5, 32)
    model.save_pretrained(tmp_path)

    def split(tensors):
        gate, up = tensors.pop("model.layers.1.experts.gate_up_proj").chunk(2, dim=1)
        down = tensors.pop("model.layers.1.experts.down_proj")
        for name, stack in {"gate": gate, "up": up, "down": down}.items():
            for expert, weight in enumerate(stack):
                tensors[f"model.layers.1.moe.experts.{expert}.{name}_proj.weight"] = weight

    tiny.edit_tensors(tmp_path, split)
    assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))


@pytest.mark.parametrize(
    "choice",
    [
        {"quantized_layers": {"layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}},
        {"ignore": ["*.shared_expert.*", "layers.0.*"]},
    ],
    ids=["listed", "not ignored"],
)
def test_what_modelopt_ignored_in_an_fp8_model_keeps_its_format(choice, qwen):
    config = DIALECTS["deepseek fp4"].config | {"quant_algo": "MIXED_PRECISION"}
    config |= {"moe_quant_algo": "NVFP4", "ignore": ["*.shared_expert.*"]} | choice
    names = {"0.mlp.experts.": "deepseek fp4", "1.mlp.experts.": "modelopt nvfp4"}
    names["shared_expert."] = "fp8 block e8m0"
    decoded = quantize_folder(
        qwen, config, lambda m: next((DIALECTS[n].write for p, n in names.items() if p in m), None)
    )
    assert formats_by_layer(qwen) == described_formats(qwen) == ["mxfp4", "nvfp4"]
    assert_experts_hold(qwen, decoded)
    shared = load_moe_block(qwen, 1).shared_expert.w2.weight
    assert torch.equal(shared, decoded["model.layers.1.mlp.shared_expert.down_proj.weight"])


def test_thousands_of_listed_modules_are_matched_quickly(tmp_path):
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "E" * 25, "hidden_size": 64}
    config |= {"n_routed_experts": 128, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    modules = [f"experts.{e}.{name}_proj" for e in range(128) for name in ("up", "down")]
    layers = {
        f"backbone.layers.{i}.mixer.{module}": {"quant_algo": "W4A16_NVFP4" if i else "FP8"}
        for i in range(24)
        for module in modules
    }
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    assert described_formats(tmp_path) == ["fp8_tensor", *["nvfp4"] * 23, "unquantized"]

    description, start = describe_model(tmp_path), time.process_time()
    for layer_idx in range(24):
        assert all(description.scheme.rule_for(description.aliases(layer_idx, m)) for m in modules)
    assert time.process_time() - start < 3  # trying each entry in turn takes ten times as long


@pytest.mark.parametrize(
    ("settings", "write"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, writers.gptq().write),
        ({"packing_format": "auto_round:auto_gptq", "sym": False}, writers.gptq(sym=False).write),
        ({"packing_format": "auto_round", "sym": False}, writers.gptq(sym=False, offset=0).write),
        ({"packing_format": "auto_round:auto_awq", "sym": False}, writers.awq),
        ({"quant_method": "intel/auto-round"}, writers.gptq(offset=0).write),
    ],
)
def test_auto_round_packs_as_gptq_or_awq(settings, write, qwen):
    decoded = quantize_folder(qwen, AUTO_ROUND | settings, lambda m: is_routed(m) and write)
    assert assert_experts_hold(qwen, decoded).problem.weight_format.name == "int4"


def test_auto_round_has_settings_for_single_modules(qwen):
    extra = {r".*layers\.0\..*": {"bits": 16, "data_type": "fp"}}
    for key in load_file(qwen / "model.safetensors"):
        if "1.mlp.experts." in key:
            extra[key.removesuffix(".weight")] = {"bits": 8}
    config, write = AUTO_ROUND | {"extra_config": extra}, writers.gptq(bits=8).write
    decoded = quantize_folder(qwen, config, lambda m: "1.mlp.experts." in m and write)
    assert formats_by_layer(qwen) == described_formats(qwen) == ["unquantized", "int8"]
    assert_experts_hold(qwen, decoded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_type": "mx_fp"}, "data_type 'mx_fp' is not supported"),
        ({"act_bits": 8}, "8-bit activations"),
        ({"rotation_config": {"block_size": 32}}, "rotates activations"),
        ({"sym": False}, "packing_format is missing"),
        ({"packing_format": "auto_round:mlx"}, "'auto_round:mlx' is not supported"),
    ],
)
def test_other_kinds_of_auto_round_are_refused(change, message, qwen):
    tiny.edit_config(qwen, quantization_config=AUTO_ROUND | change)
    with pytest.raises(ValueError, match=message):
        describe_model(qwen)


def test_gptq_may_keep_its_config_in_a_file_of_its_own(qwen):
    decoded = quantize_experts(qwen, "gptq act-order")
    tiny.edit_config(qwen, quantization_config=None)
    settings = {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    (qwen / "quantize_config.json").write_text(json.dumps(settings))
    assert_experts_hold(qwen, decoded)


def test_rotations_that_are_in_the_weights_need_nothing_more(tmp_path):
    model, x = tiny.build("qwen2_moe", shared_expert_intermediate_size=32), tiny.tokens(2, 5, 32)
    rotations = [
        TransformArgs(targets=r"re:.*shared_expert\.up_proj", location="weight_output"),
        TransformArgs(targets=r"re:.*shared_expert\.down_proj", location="weight_input"),
    ]
    transforms = TransformConfig(
        config_groups={"R": TransformScheme(type="hadamard", apply=rotations)}
    )
    apply_transform_config(model, transforms)
    model.save_pretrained(tmp_path)
    config = {"quant_method": "compressed-tensors"}
    config["transform_config"] = transforms.model_dump(mode="json")
    tiny.edit_config(tmp_path, quantization_config=config)
    assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))


@pytest.mark.parametrize("keys", [["quantization"], ["quantization", "quantization_config"]])
def test_mlx_is_named(keys, qwen):
    tiny.edit_config(qwen, **{key: {"group_size": 64, "bits": 6} for key in keys})
    with pytest.raises(ValueError, match="6 bits by MLX"):
        describe_model(qwen)


def test_the_architecture_wins_over_a_borrowed_model_type(tmp_path):
    model, x = tiny.build("minimax_m2"), tiny.tokens(2, 5, 32)
    model.save_pretrained(tmp_path)
    tiny.edit_config(tmp_path, model_type="mixtral", scoring_func="sigmoid")
    assert describe_model(tmp_path).model_type == "minimax_m2"
    assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))

    tiny.edit_config(tmp_path, architectures=["SomeOtherForCausalLM"])
    with pytest.raises(ValueError, match="scoring_func 'sigmoid' is not supported"):
        describe_model(tmp_path).routing_method()


def test_scales_of_the_cache_are_told_from_weights():
    cache = "kv_scale k_scale attn.v_scale k_proj.k_scale v_proj.v_bias k_zero_point q_scale "
    cache += "k_proj.output_scale prob_output_scale v_bmm_quantizer._amax k_proj.k_zero_point"
    cache += " k_cache.scale"
    others = "k_proj.weight_scale k_proj.input_scale k_proj.bias v_bias o_proj.output_scale "
    others += "qk_scale k_proj.weight_zero_point"
    assert all(is_cache_scale(f"model.layers.0.self_attn.{name}") for name in cache.split())
    assert not any(is_cache_scale(f"model.layers.0.self_attn.{name}") for name in others.split())
