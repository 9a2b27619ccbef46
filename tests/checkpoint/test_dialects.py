"""Quantized checkpoints decode to what their writers meant."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import moe_core.hf
from moe_contracts import Fp8BlockFormat, Int8Format, projection_tensors
from moe_core import ModelConfig, QuantConfig
from moe_core.checkpoint import load_moe_block
from moe_core.checkpoint.stored_layer import open_layer
from tests.checkpoint import tiny, writers
from tests.checkpoint.tiny import describe_model
from tests.checkpoint.writers import DIALECTS, is_routed, quantize_folder

NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
ONLINE_ROTATION = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
LAST_BIT = {"rtol": 3e-7, "atol": 0}


def quantize_experts(folder, name):
    dialect = DIALECTS[name]
    return quantize_folder(folder, dialect.config, lambda m: is_routed(m) and dialect.write)


def matrices(layer, expert):
    tensors, weight_format = layer.experts.read(expert), layer.problem.weight_format
    return {p: weight_format.of(p).dequantize(projection_tensors(tensors, p)) for p in NAMES}


def assert_experts_hold(folder, decoded, layer_idx=1):
    layer, tensors = open_layer(folder, layer_idx), load_file(folder / "model.safetensors")
    for expert in range(layer.problem.num_experts):
        prefix = f"model.layers.{layer_idx}.mlp.experts.{expert}"
        expected = {p: decoded[f"{prefix}.{name}.weight"] for p, name in NAMES.items()}
        g_idx = tensors.get(
            f"{prefix}.down_proj.g_idx", tensors.get(f"{prefix}.down_proj.weight_g_idx")
        )
        if g_idx is not None:  # act-order renumbers an expert's hidden units
            order = g_idx.argsort(stable=True)
            expected = {p: w[:, order] if p == "w2" else w[order] for p, w in expected.items()}
        torch.testing.assert_close(matrices(layer, expert), expected, **LAST_BIT)
    return layer


def plain_model(folder, decoded):
    """transformers, on a plain checkpoint that holds the decoded values."""
    tiny.edit_tensors(folder, lambda tensors: tensors.update(decoded))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("name", DIALECTS)
def test_experts_decode_exactly_and_stay_packed(name, qwen):
    layer = assert_experts_hold(qwen, quantize_experts(qwen, name))

    for problem in (layer.problem, describe_model(qwen).problem(1)):
        assert problem.weight_format.name == DIALECTS[name].format_name
        assert problem.activation_format == DIALECTS[name].activation_format
    tensors = load_file(qwen / "model.safetensors")
    on_disk = sum(t.nbytes for key, t in tensors.items() if "1.mlp.experts." in key)
    weights = load_moe_block(qwen, 1).experts.backend.weights
    assert sum(tensor.nbytes for tensor in weights.values()) <= 1.1 * on_disk


@pytest.mark.parametrize("name", [n for n, d in DIALECTS.items() if d.activation_format != "int8"])
def test_a_whole_quantized_model_gives_the_logits_of_its_decoded_weights(name, qwen, tmp_path):
    plain, dialect = shutil.copytree(qwen, tmp_path / "plain"), DIALECTS[name]
    has_fp8_elsewhere = name in ("deepseek fp4", "w4afp8")
    other = DIALECTS["fp8 block"].write if has_fp8_elsewhere else dialect.write
    decoded = quantize_folder(
        qwen,
        dialect.config,
        lambda module: dialect.write if is_routed(module) else module.endswith("_proj") and other,
    )
    reference, ids, x = plain_model(plain, decoded), tiny.token_ids(), tiny.tokens(2, 5, 160)

    assert_close(load_moe_block(qwen, 1)(x), tiny.block_output(reference, 1, x))
    logits = moe_core.hf.load_model(qwen)(ids).logits
    torch.testing.assert_close(logits, reference(ids).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["fp8 block", "fp8 block e8m0", "mxfp8", "deepseek fp4"])
def test_these_writers_agree_with_the_reader_in_transformers(name):
    """On whole blocks only, since that reader misplaces the scales of ragged ones."""
    stored, decoded = DIALECTS[name].write(0.2 * tiny.tokens(256, 384))
    theirs = Fp8Dequantize(None)._dequantize_one(*stored.values(), torch.float32)
    assert torch.equal(theirs, decoded)


def test_awq_reads_as_compressed_tensors_converts_it(qwen):
    decoded = quantize_experts(qwen, "awq")
    tiny.edit_tensors(qwen, AutoAWQConverter(group_size=32).process)
    tiny.edit_config(qwen, quantization_config=DIALECTS["ct int4 asymmetric"].config)
    assert_experts_hold(qwen, decoded)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "name", ["ct nvfp4", "ct fp8 tensor", "ct fp8 block", "ct int4 asymmetric"]
)
def test_stacked_experts_keep_the_scales_of_gate_and_up_apart(name, fuse, qwen):
    decoded = quantize_experts(qwen, name)
    packer = MoEExpertPacker.from_pretrained(qwen, fuse_gate_up=fuse)

    def pack(tensors):
        packed = packer.process(dict(tensors))
        tensors.clear()
        tensors.update(packed)

    tiny.edit_tensors(qwen, pack)
    assert_experts_hold(qwen, decoded)


def test_the_expert_id_may_follow_the_projection(qwen):
    decoded = quantize_experts(qwen, "modelopt nvfp4")

    def rename(tensors):
        for key in [key for key in tensors if is_routed(key)]:
            *block, expert, projection, suffix = key.split(".")
            tensors[".".join([*block, projection, expert, suffix])] = tensors.pop(key)

    tiny.edit_tensors(qwen, rename)
    assert_experts_hold(qwen, decoded)


def quantize_fused(folder, dialect, *, transposed, rename=lambda key, suffix: f"{key}_{suffix}"):
    """Quantize each expert's gate and up as one matrix, and keep the stacks."""
    decoded = {}

    def turn(tensor):
        return tensor.T if transposed and tensor.ndim == 2 else tensor

    def change(tensors):
        for key in [
            key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            written = [dialect.write(turn(weight)) for weight in tensors.pop(key)]
            decoded[key] = torch.stack([turn(values) for _, values in written])
            for suffix in written[0][0]:
                stack = torch.stack([turn(stored[suffix]) for stored, _ in written])
                tensors[key if suffix == "weight" else rename(key, suffix)] = stack

    tiny.edit_tensors(folder, change)
    tiny.edit_config(folder, quantization_config=dialect.config)
    return decoded


@pytest.mark.parametrize(
    ("case", "name", "width"),
    [
        ("llama4_text", "modelopt nvfp4", 32),
        ("llama4_text", "modelopt fp8", 32),
        ("gpt_oss", "modelopt fp8 channel", 64),
        ("gpt_oss", "fp8 block", 96),
        ("mixtral", "fp8 block", 192),
        ("mixtral", "fp8 block", 32),
    ],
)
def test_experts_that_were_quantized_fused(case, name, width, tmp_path):
    model = tiny.build(case, hidden_size=64, intermediate_size=width)
    model.save_pretrained(tmp_path, save_original_format=False)
    decoded = quantize_fused(tmp_path, DIALECTS[name], transposed=case != "mixtral")
    model.load_state_dict(decoded, strict=False)
    x = tiny.tokens(2, 5, 64)
    assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))


def test_a_fused_block_grid_that_could_be_two_is_refused(tmp_path):
    tiny.build("mixtral", intermediate_size=96).save_pretrained(
        tmp_path, save_original_format=False
    )
    quantize_fused(tmp_path, DIALECTS["fp8 block"], transposed=False)
    with pytest.raises(ValueError, match=r"gate_up_proj.*ends inside a scale block"):
        load_moe_block(tmp_path, 1)


@pytest.mark.parametrize("is_native", [False, True], ids=["transformers' names", "OpenAI's names"])
def test_gpt_oss_blocks_decode_as_in_transformers(is_native, tmp_path):
    (model := tiny.build("gpt_oss")).save_pretrained(tmp_path)
    for key, values in writers.write_gpt_oss_blocks(tmp_path, seed=3).items():
        model.get_parameter(key).copy_(values)

    def change(tensors):
        renames = {"model.layers": "block", "router": "gate", "experts.gate_up_proj": "mlp1"}
        renames |= {"experts.down_proj": "mlp2", "_blocks": "_weight.blocks"}
        for old, new in (renames | {"_scales": "_weight.scales"}).items() if is_native else ():
            for key in [key for key in tensors if old in key]:
                tensors[key.replace(old, new)] = tensors.pop(key)

    tiny.edit_tensors(tmp_path, change)
    if is_native:
        config = {"num_hidden_layers": 2, "num_experts": 8, "experts_per_token": 2}
        config |= {"hidden_size": 32, "intermediate_size": 32, "swiglu_limit": 0.9}
        (tmp_path / "config.json").write_text(json.dumps(config | {"swiglu_alpha": 1.3}))
    else:
        tiny.edit_config(tmp_path, quantization_config=writers.GPT_OSS_MXFP4)
        ids = tiny.token_ids()
        assert_close(moe_core.hf.load_model(tmp_path)(ids).logits, model(ids).logits)
    block, x = load_moe_block(tmp_path, 1), tiny.tokens(2, 5, 32)
    assert block.experts.problem.weight_format.name == "mxfp4"
    assert_close(block(x), tiny.block_output(model, 1, x))


def formats_by_layer(folder):
    return [open_layer(folder, i).problem.weight_format.name for i in (0, 1)]


@pytest.mark.parametrize(
    ("name", "exclusion"),
    [
        ("fp8 block", {"modules_to_not_convert": ["model.layers.0", "mlp.gate", "gate"]}),
        ("fp8 block", {"ignored_layers": ["model.layers.0.mlp.experts"]}),
        ("ct int4", {"ignore": [r"re:.*layers\.0\..*"]}),
        ("modelopt nvfp4", {"exclude_modules": ["model.layers.0.*"]}),
        ("gptq", {"dynamic": {r"-:.*layers\.0\.": {}}}),
    ],
)
def test_an_excluded_layer_stays_unquantized(name, exclusion, qwen):
    dialect = DIALECTS[name]
    config = dialect.config | exclusion
    decoded = quantize_folder(qwen, config, lambda m: "1.mlp.experts." in m and dialect.write)
    assert formats_by_layer(qwen) == ["unquantized", dialect.format_name]
    assert describe_model(qwen).problem(0).weight_format.name == "unquantized"
    assert_experts_hold(qwen, decoded)


def mixed_configs():
    fp8, int4 = (
        DIALECTS[name].config["config_groups"]["group_0"] for name in ("ct fp8 channel", "ct int4")
    )
    groups = {
        "everything": fp8 | {"format": "float-quantized"},
        "second": int4 | {"format": "pack-quantized", "targets": [r"re:.*layers\.1\..*"]},
    }
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "FP8"}}
    layers["model.layers.1.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
    return [
        (
            {
                "quant_method": "compressed-tensors",
                "format": "mixed-precision",
                "config_groups": groups,
            },
            ("ct fp8 channel", "ct int4"),
        ),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": layers,
            },
            ("modelopt fp8", "modelopt nvfp4"),
        ),
        (
            DIALECTS["gptq act-order"].config | {"dynamic": {r"+:.*layers\.1\.": {"bits": 8}}},
            ("gptq act-order", "gptq int8 act-order"),
        ),
    ]


@pytest.mark.parametrize(("config", "names"), mixed_configs())
def test_each_layer_has_its_own_precision(config, names, qwen):
    decoded = quantize_folder(
        qwen, config, lambda m: is_routed(m) and DIALECTS[names[int(m.split(".")[2])]].write
    )
    assert formats_by_layer(qwen) == [DIALECTS[name].format_name for name in names]
    for layer_idx in (0, 1):
        assert_experts_hold(qwen, decoded, layer_idx)


def test_projections_keep_formats_of_their_own(qwen):
    dialect = DIALECTS["fp8 block"]
    config = dialect.config | {"modules_to_not_convert": ["down_proj"]}
    decoded = load_file(qwen / "model.safetensors")
    decoded |= quantize_folder(
        qwen, config, lambda m: is_routed(m) and "down" not in m and dialect.write
    )
    mixed = assert_experts_hold(qwen, decoded).problem.weight_format
    assert [mixed.of(name).name for name in ("w1", "w2")] == ["fp8_block", "unquantized"]


def test_experts_of_two_formats_in_one_layer_are_dequantized_with_a_warning(qwen):
    dialect = DIALECTS["fp8 block"]
    config = dialect.config | {"modules_to_not_convert": ["experts.1"]}
    decoded = load_file(qwen / "model.safetensors")
    decoded |= quantize_folder(
        qwen, config, lambda m: is_routed(m) and "experts.1." not in m and dialect.write
    )
    with pytest.warns(UserWarning, match="mix fp8_block and unquantized"):
        assert assert_experts_hold(qwen, decoded).problem.weight_format.name == "unquantized"


def test_group_sizes_that_differ_in_one_layer_meet_on_the_finer_grid(qwen):
    coarse, fine = writers.gptq(group_size=64), writers.gptq(group_size=32, sym=False)
    config = fine.config | {"dynamic": {".*down_proj": {"group_size": 64, "sym": True}}}
    decoded = quantize_folder(
        qwen, config, lambda m: is_routed(m) and (coarse if "down" in m else fine).write
    )
    assert assert_experts_hold(qwen, decoded).problem.weight_format.group_size == 32


def test_modelopt_may_keep_its_config_in_a_file_of_its_own(qwen):
    decoded = quantize_experts(qwen, "modelopt nvfp4")
    tiny.edit_config(qwen, quantization_config=None)
    (qwen / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    )
    assert assert_experts_hold(qwen, decoded).experts.read(0)["w2.input_scale"] == 0.25


def test_deepseek_v4_names_its_expert_dtype_at_the_top_level(qwen):
    decoded = quantize_experts(qwen, "deepseek fp4")
    tiny.edit_config(qwen, quantization_config=DIALECTS["fp8 block"].config, expert_dtype="fp4")
    assert_experts_hold(qwen, decoded)


def test_compressed_tensors_input_scales_are_divisors(qwen):
    quantize_experts(qwen, "ct nvfp4")
    key = "model.layers.1.mlp.experts.0.up_proj.input_global_scale"
    tiny.edit_tensors(qwen, lambda tensors: tensors.update({key: torch.tensor([8.0])}))
    assert open_layer(qwen, 1).experts.read(0)["w3.input_scale"] == 0.125


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8 block", {"quant_method": "bitsandbytes"}, r"config.json.*'bitsandbytes' is not"),
        ("fp8 block", {"weight_block_size": [64, 64]}, r"safetensors.*weight_scale_inv.*\[3, 3\]"),
        ("fp8 block", {"weight_block_size": None}, r"safetensors.*weight_scale_inv.*fp8_tensor"),
        ("fp8 block", {"ignored_layers": ["experts"]}, r"safetensors.*config.json.*excludes it"),
        ("fp8 block", None, r"safetensors.*config.json names no quantization"),
        ("gptq", {"bits": 3}, r"config.json.*3-bit"),
        ("gptq", {"bits": 8}, r"safetensors.*int8"),
        ("gptq", {"group_size": "32"}, r"config.json.*group_size must be an integer"),
        ("gptq asymmetric", {"sym": True}, r"safetensors.*says symmetric"),
        ("gptq", {"checkpoint_format": "marlin"}, r"config.json.*'marlin' is not"),
        ("gptq", {"dynamic": {"-:(": {}}}, r"config.json.*no regular expression"),
        ("gptq act-order", {"desc_act": False}, r"safetensors.*no act-order"),
        ("awq", {"version": "gemv"}, r"config.json.*'gemv' is not"),
        ("modelopt nvfp4", {"quant_algo": "NVFP4_SVD"}, r"config.json.*'NVFP4_SVD' is not"),
        ("modelopt nvfp4", DIALECTS["ct nvfp4"].config, r"safetensors.*weight_global_scale"),
        (
            "ct int4",
            {"transform_config": ONLINE_ROTATION},
            r"config.json.*transform_config.*'input'",
        ),
        ("ct int4", {"format": "marlin-24"}, r"config.json.*'marlin-24' is not"),
        ("ct int4 asymmetric", DIALECTS["ct int4"].config, r"safetensors.*says symmetric"),
        ("ct int4", DIALECTS["ct int4 asymmetric"].config, r"safetensors.*weight_zero_point"),
    ],
)
def test_a_quantization_config_that_is_unknown_or_untrue_is_named(name, change, message, qwen):
    quantize_experts(qwen, name)
    tiny.edit_config(qwen, quantization_config=change and DIALECTS[name].config | change)
    with pytest.raises(ValueError, match=message):
        load_moe_block(qwen, 1)


@pytest.mark.parametrize("name", ["fp8 block", "ct int4"])
def test_a_config_that_claims_a_format_for_plain_tensors_is_named(name, qwen):
    tiny.edit_config(qwen, quantization_config=DIALECTS[name].config)
    with pytest.raises(ValueError, match=r"safetensors.*is not quantized, but .*config.json"):
        load_moe_block(qwen, 1)


def test_a_block_can_be_quantized_on_loading_but_not_twice(qwen):
    config = ModelConfig(quant_config=QuantConfig("W8A16"))
    original = load_file(qwen / "model.safetensors")["model.layers.1.mlp.experts.2.up_proj.weight"]
    state = load_moe_block(qwen, 1, model_config=config).experts.state_dict()
    rounded = Int8Format().dequantize(projection_tensors(state, "2.w3"))
    assert ((rounded - original).abs() <= 0.501 * state["2.w3.weight_scale"]).all()

    quantize_experts(qwen, "fp8 block")
    same = ModelConfig(quant_config=QuantConfig("FP8_BLOCK_SCALES"))
    assert (
        load_moe_block(qwen, 1, model_config=same).experts.problem.weight_format == Fp8BlockFormat()
    )
    with pytest.raises(ValueError, match="quantized already"):
        load_moe_block(qwen, 1, model_config=config)


@pytest.mark.parametrize(
    ("quant", "weights", "activations"),
    [
        (None, "nvfp4", "nvfp4"),
        (QuantConfig(activation_format="int8"), "nvfp4", "int8"),
        (QuantConfig("W4A16_NVFP4"), "nvfp4", None),
        (QuantConfig("NO_QUANT"), "unquantized", None),
    ],
)
def test_a_named_algorithm_wins_over_the_checkpoints(quant, weights, activations, qwen, tmp_path):
    plain = shutil.copytree(qwen, tmp_path / "plain")
    reference = plain_model(plain, quantize_experts(qwen, "modelopt nvfp4"))
    block = load_moe_block(qwen, 1, model_config=ModelConfig(quant_config=quant))
    problem, x = block.experts.problem, tiny.tokens(2, 5, 160)
    assert (problem.weight_format.name, problem.activation_format) == (weights, activations)
    if activations is None:
        assert_close(block(x), tiny.block_output(reference, 1, x))
