"""Saved and quantized checkpoints, read back by us, transformers and compressed-tensors."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from typer.testing import CliRunner

from moe_contracts import Fp8BlockFormat, Mxfp8Format, projection_tensors
from moe_core import ModelConfig, QuantConfig
from moe_core.cli.quantize import app
from moe_core.config import MoeLoadBalancerConfig
from moe_core.config.quant import QUANTIZE_FORMATS
from moe_core.hf import convert, load_model, quantizing, saving
from tests.checkpoint import tiny
from tests.checkpoint.writers import DIALECTS, is_routed, quantize_folder
from tests.hf import architectures
from tests.support.ranks import mapping

WIDTHS = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
UNWRITABLE = [name for name in DIALECTS if "act-order" in name or name == "modelopt w4a8"]


def logits(model):
    with torch.no_grad():
        return model(tiny.token_ids()).logits


def tensors_in(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert (tensor.dtype, tensor.shape) == (expected[key].dtype, expected[key].shape), key
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (tensor, expected[key]))), key


def quantize(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    tiny.build("mixtral", intermediate_size=96, tie_word_embeddings=True).save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "modeling.py").write_text("")
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    tiny.build("qwen2_moe", num_experts=4, **WIDTHS).save_pretrained(folder)
    return folder


def assert_their_reader_gives_our_values(folder, model, module, names):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    reader, tensors = BaseCompressor.get_value_from_registry(scheme.format), tensors_in(folder)
    layer = model.model.layers[1].mlp.experts.layer
    state = {key[2:]: tensor for key, tensor in layer.state_dict().items() if key.startswith("3.")}
    for projection, name in zip(("w1", "w3", "w2"), names, strict=True):
        prefix = f"model.layers.1.{module}.experts.3.{name}."
        stored = {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
        theirs = reader.decompress(stored, scheme)["weight"]
        ours = layer.problem.weight_format.dequantize(projection_tensors(state, projection))
        # It computes in the dtype that it returns: one rounding, and for NVFP4's scales one more.
        roundings = 2 if "nvfp4" in scheme.format else 1
        rtol = roundings * torch.finfo(theirs.dtype).eps / 2 * 1.01
        torch.testing.assert_close(theirs.float(), ours, rtol=rtol, atol=0)


@pytest.mark.parametrize("dense", [None, "int4"])
@pytest.mark.parametrize("name", QUANTIZE_FORMATS)
def test_it_reopens_bit_for_bit_and_the_command_writes_the_same(mixtral, name, dense, tmp_path):
    model = load_model(mixtral, quantize=name, quantize_dense=dense)
    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    assert len([*(tmp_path / "saved").glob("model-*-of-*.safetensors")]) > 2
    reopened = load_model(tmp_path / "saved")
    assert torch.equal(logits(reopened), logits(model))
    assert_their_reader_gives_our_values(
        tmp_path / "saved", model, "block_sparse_moe", ("w1", "w3", "w2")
    )
    expected = tensors_in(tmp_path / "saved")
    reopened.save_pretrained(tmp_path / "saved")  # over its own files, and in fewer
    assert_same_bytes(tensors_in(tmp_path / "saved"), expected)

    options = ["--format", name, *(["--quantize-dense", dense] if dense else [])]
    quantize(mixtral, "-o", tmp_path / "written", *options)
    assert_same_bytes(tensors_in(tmp_path / "written"), expected)
    assert torch.equal(logits(load_model(tmp_path / "written")), logits(model))


@pytest.mark.parametrize(
    ("experts", "dense"),
    [
        ("int8", None),
        ("int4", None),
        ("fp8", None),
        ("mxfp4", None),
        ("int8", "int8"),
        (None, "fp8"),
    ],
)
def test_transformers_reads_it(mixtral, experts, dense, tmp_path):
    model = load_model(mixtral, quantize=experts, quantize_dense=dense)
    model.save_pretrained(tmp_path)
    stock, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    # It rounds each int4 weight to the scale's fp16, whose step is 1e-3.
    limit = 1e-3 if experts == "int4" else 1e-5
    torch.nn.Module.float(stock)  # MXFP4 arrives in bf16
    assert (logits(stock) - logits(model)).norm() < limit * logits(model).norm()


@pytest.mark.parametrize("name", DIALECTS)
def test_a_published_format_is_kept_or_refused(qwen, name, tmp_path):
    source, dialect = shutil.copytree(qwen, tmp_path / "source"), DIALECTS[name]
    quantize_folder(source, dialect.config, lambda module: is_routed(module) and dialect.write)
    model = load_model(source)
    if name in UNWRITABLE:
        with pytest.raises(ValueError, match="compressed-tensors has no place for"):
            model.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()
        return
    model.save_pretrained(tmp_path / "saved")
    before, after = (
        m.model.layers[1].mlp.experts.layer for m in (model, load_model(tmp_path / "saved"))
    )
    assert after.problem == before.problem
    for key, tensor in before.state_dict().items():
        found = after.state_dict()[key]
        if name.startswith("modelopt nvfp4") and key.endswith(("scale_2", "input_scale")):
            torch.testing.assert_close(found, tensor, rtol=2**-23, atol=0)  # stored as a divisor
        else:
            assert_same_bytes({key: found}, {key: tensor})
    names = ("gate_proj", "up_proj", "down_proj")
    assert_their_reader_gives_our_values(tmp_path / "saved", model, "mlp", names)


@pytest.mark.parametrize(
    "architecture", ["gpt_oss", "inkling", "ernie4_5_vl_moe", "diffusion_gemma"]
)
def test_the_command_takes_rearranged_and_tied_experts(architecture, tmp_path):
    architectures.build(architecture).save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", "-o", tmp_path / "written", "--quantize-dense", "int8")
    found = load_model(tmp_path / "written")
    expected = load_model(tmp_path / "source", quantize="int8", quantize_dense="int8")
    assert torch.equal(architectures.output(found), architectures.output(expected))
    expected.save_pretrained(tmp_path / "saved")
    found = load_model(tmp_path / "saved")
    assert torch.equal(architectures.output(found), architectures.output(expected))


def test_the_command_reports_sizes_copies_the_tokenizer_and_loses_nothing(mixtral, tmp_path):
    result = quantize(mixtral, "-o", tmp_path / "out", "--format", "int4")
    before, after = (
        sum(t.nbytes for t in tensors_in(f).values()) for f in (mixtral, tmp_path / "out")
    )
    assert f"{before / 2**20:.1f} MiB of weights became {after / 2**20:.1f} MiB" in result.stdout
    assert "Quantizing: 100%" in result.stderr
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    with pytest.raises(FileExistsError, match="holds a model already"):
        quantize(mixtral, "-o", mixtral)
    with pytest.raises(ValueError, match="quantized already"):
        quantize(tmp_path / "out", "-o", tmp_path / "twice")
    damaged = shutil.copytree(mixtral, tmp_path / "damaged")
    tiny.edit_tensors(damaged, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"missing model\.norm\.weight"):
        quantize(damaged, "-o", tmp_path / "twice")
    assert not (tmp_path / "twice").exists()


def test_the_command_copies_every_part_of_a_tokenizer_and_replaces_no_file(mixtral, tmp_path):
    source = shutil.copytree(mixtral, tmp_path / "source")
    names = ["additional_chat_templates/tools.jinja", "tokenizer.model.v3", "MODEL_LICENCE"]
    (source / "additional_chat_templates").mkdir()
    for name in names:
        (source / name).write_text(name)
    quantize(source, "-o", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in names] == names
    for name in ("model.safetensors", "tokenizer.json"):
        (folder := tmp_path / f"has {name}").mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(FileExistsError, match="name another folder"):
            quantize(source, "-o", folder)
        assert (folder / name).read_text() == "mine"


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_the_files_hold_too(mixtral, factor, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor

    tiny.edit_tensors(source := shutil.copytree(mixtral, tmp_path / "source"), add_head)
    quantize(source, "-o", tmp_path / "out", "--quantize-dense", "int8")
    assert not json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"]
    expected = logits(load_model(source, quantize="int8", quantize_dense="int8"))
    assert torch.equal(logits(load_model(tmp_path / "out")), expected)


def test_the_command_refuses_more_layers_than_the_config_has(mixtral, tmp_path):
    config = shutil.copytree(mixtral, tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    with pytest.raises(ValueError, match=r"layers\.1\..*experts.* is unexpected"):
        quantize(config.parent, "-o", tmp_path / "out")


def test_a_head_that_transformers_keeps_in_fp32_reopens_bit_for_bit(tmp_path):
    architectures.build("hy_v4").save_pretrained(tmp_path / "source")
    model = load_model(tmp_path / "source", torch.bfloat16, quantize="int8", quantize_dense="int8")
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(*map(architectures.output, (load_model(tmp_path / "out"), model)))


def test_a_model_that_nothing_holds_is_saved_as_it_last_was(mixtral, tmp_path):
    def edited():
        model = load_model(mixtral, quantize="int8")
        model.generation_config = transformers.GenerationConfig(eos_token_id=7)
        return model

    edited().save_pretrained(tmp_path)
    assert load_model(tmp_path).generation_config.eos_token_id == 7


def test_convert_takes_a_saved_model_that_transformers_opened(mixtral, tmp_path):
    quantize(mixtral, "-o", tmp_path)
    model = convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.testing.assert_close(logits(model), logits(load_model(tmp_path)), atol=1e-4, rtol=1e-4)


def test_an_interrupted_run_leaves_no_model_and_keeps_the_earlier_one(
    mixtral, tmp_path, monkeypatch
):
    model = load_model(mixtral, quantize="int8")
    model.save_pretrained(tmp_path / "earlier")
    kept, seen, write = tensors_in(tmp_path / "earlier"), [], saving.write_with_progress

    def interrupted(folder, groups, *arguments):
        write(folder, groups[:-1], *arguments)
        seen.append({path.name for path in folder.parent.iterdir()})  # what a kill would leave
        raise KeyboardInterrupt

    for module in (saving, quantizing):
        monkeypatch.setattr(module, "write_with_progress", interrupted)
    assert quantize(mixtral, "-o", tmp_path / "new").exit_code != 0
    assert seen == [{".incomplete"}]
    assert not (tmp_path / "new").exists()
    with pytest.raises(KeyboardInterrupt):
        load_model(mixtral, quantize="int4").save_pretrained(tmp_path / "earlier")
    assert_same_bytes(tensors_in(tmp_path / "earlier"), kept)
    assert torch.equal(logits(load_model(tmp_path / "earlier")), logits(model))


def test_what_save_pretrained_cannot_do_is_refused_and_an_adapter_is_saved_alone(mixtral, tmp_path):
    model = load_model(mixtral, quantize="int8")
    for argument in ({"variant": "q"}, {"state_dict": {}}, {"push_to_hub": True}):
        with pytest.raises(ValueError, match=f"cannot take {next(iter(argument))}"):
            model.save_pretrained(tmp_path / "out", **argument)
    model.save_pretrained(tmp_path / "out", is_main_process=False)
    assert not (tmp_path / "out").exists()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "out")
    assert all("lora" in key for key in tensors_in(tmp_path / "out"))


def test_a_converted_model_saves_too(tmp_path):
    config = ModelConfig(quant_config=QuantConfig("W8A16"))
    model = convert(tiny.build("granitemoe"), config)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), logits(model))


def save_on_each_rank(source, folder, name, ep_size, slots):
    balancer = MoeLoadBalancerConfig(num_slots=slots) if slots else None
    config = ModelConfig(mapping=mapping(ep_size, dp=False), moe_load_balancer=balancer)
    model = load_model(source, model_config=config, quantize=name)
    try:
        model.save_pretrained(folder, is_main_process=config.mapping.rank == 0)
    except (OSError, ValueError) as error:
        return type(error).__name__
    return (folder / "config.json").exists(), model.num_parameters()


@pytest.mark.parametrize(
    ("case", "name", "ep_size", "slots"),
    [
        ("mixtral", "int4", 2, 12),
        ("mixtral", "nvfp4", 1, 0),
        ("gpt_oss", "int8", 1, 0),
        ("mixtral", None, 2, 0),
        ("gpt_oss", None, 1, 0),
    ],
)
def test_several_ranks_write_what_one_would(ranks, case, name, ep_size, slots, tmp_path):
    reference = tiny.build(case, intermediate_size=96)
    reference.save_pretrained(tmp_path / "source")
    load_model(tmp_path / "source", quantize=name).save_pretrained(tmp_path / "one")
    results = ranks(2).run(
        save_on_each_rank, tmp_path / "source", tmp_path / "two", name, ep_size, slots
    )
    assert results == [(True, reference.num_parameters())] * 2
    assert_same_bytes(tensors_in(tmp_path / "two"), tensors_in(tmp_path / "one"))
    assert torch.equal(logits(load_model(tmp_path / "two")), logits(load_model(tmp_path / "one")))


def test_all_ranks_hear_that_the_first_cannot_write(ranks, mixtral, tmp_path):
    (tmp_path / "file").touch()
    results = ranks(2).run(save_on_each_rank, mixtral, tmp_path / "file", "int8", 2, 0)
    assert results == ["NotADirectoryError", "MoERankError"]


@pytest.mark.parametrize(
    ("weights", "activations"), [(Fp8BlockFormat(block=(32, 32)), "fp8"), (Mxfp8Format(), "mxfp8")]
)
def test_activations_in_groups_of_32_keep_their_kind(mixtral, weights, activations, tmp_path):
    quant = QuantConfig(weight_format=weights, activation_format=activations)
    load_model(mixtral, model_config=ModelConfig(quant_config=quant)).save_pretrained(tmp_path)
    assert tiny.describe_model(tmp_path).problem(1).activation_format == activations
