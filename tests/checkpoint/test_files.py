"""Checkpoints as users have them: sharded, linked, damaged, or at odds with their config."""

import json
import resource
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_core.hf
from moe_core.checkpoint import (
    families,
    get_family,
    load_moe_block,
    register_family,
)
from moe_core.checkpoint.tensor_file import read_header
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.checkpoint import tiny
from tests.checkpoint.tiny import describe_model
from tests.checkpoint.writers import DIALECTS, quantize_folder

INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.1.mlp.experts.1.up_proj.weight"
LOADERS = pytest.mark.parametrize(
    "load",
    [lambda folder: load_moe_block(folder, 1), moe_core.hf.load_model],
    ids=["block", "model"],
)


def shard(folder):
    """Layer 1 has its experts in a second file and the rest of its block in a third."""
    tensors = load_file(folder / "model.safetensors")

    def file_of(key):
        name = "second" if "1.mlp.experts" in key else "third" if "1.mlp" in key else "first"
        return f"{name}.safetensors"

    for name in set(map(file_of, tensors)):
        save_file({key: t for key, t in tensors.items() if file_of(key) == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": {key: file_of(key) for key in tensors}}))


def output(folder):
    return load_moe_block(folder, 1)(tiny.tokens(3, 160))


def test_a_block_needs_only_its_own_shards(qwen):
    expected = output(qwen)
    shard(qwen)
    (qwen / "first.safetensors").unlink()
    assert torch.equal(output(qwen), expected)


def test_a_hub_cache_of_links_loads_by_name_from_an_awkward_path(qwen, tmp_path, monkeypatch):
    expected = output(qwen)
    shard(qwen)
    config = qwen / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    repository, commit = tmp_path / "modèles à moi" / "models--someone--tiny", "0" * 40
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for blob in shutil.move(qwen, repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    for name in ("someone/tiny", snapshot, str(snapshot)):
        assert torch.equal(output(name), expected)
    assert moe_core.hf.load_model("someone/tiny").name_or_path == "someone/tiny"
    with pytest.raises(FileNotFoundError, match="'someone/other' not found"):
        load_moe_block("someone/other", 1)


@LOADERS
def test_tensors_of_rare_dtypes_do_not_stop_a_load(load, qwen):
    data = (path := qwen / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entries, body = json.loads(data[8:end]), data[end:]
    bits = {"C64": 64, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F6_E2M3": 6, "F6_E3M2": 6, "F4": 4}
    for dtype, size in bits.items():
        offsets = [len(body), len(body := body + bytes(3 * size))]
        entries[f"extra.{dtype}"] = {"dtype": dtype, "shape": [8, 3], "data_offsets": offsets}
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + body)
    assert read_header(path)["extra.F6_E2M3"].read().nbytes == 18
    load(qwen)


def test_one_block_of_a_file_larger_than_memory_loads(qwen):
    expected, path, huge = output(qwen), qwen / "model.safetensors", 1 << 40
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entry = {
        "dtype": "U8",
        "shape": [huge],
        "data_offsets": [len(data) - end, len(data) - end + huge],
    }
    header = json.dumps(json.loads(data[8:end]) | {"padding": entry}).encode()
    header += b" " * (1 - len(header) % 2)  # no tensor is aligned any more
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + data[end:])
        file.truncate(file.tell() + huge)  # a hole, which takes no space
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (huge // 2, limits[1]))
    try:
        assert torch.equal(output(qwen), expected)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        path.unlink()


def test_every_dtype_reads_as_safetensors_wrote_it(tmp_path):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn"
    data = torch.arange(8192).remainder(2).byte().view(2, -1)
    names = [*dtypes.split(), "float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e5m2", "complex64"]
    names += ["float8_e4m3fnuz", "float8_e5m2fnuz", "uint16", "uint32", "uint64"]
    tensors = {name: data.clone().view(getattr(torch, name)) for name in names}
    save_file(tensors | {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3)}, tmp_path / "all")
    stored = read_header(tmp_path / "all")
    for name, tensor in tensors.items():
        assert (stored[name].dtype, stored[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(stored[name].select(1).read().view(torch.uint8), data[1])
    assert stored["scalar"].read() == 1.5
    assert stored["empty"].read().shape == (0, 3)


@LOADERS
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"!", "is corrupt"),
        (lambda data: data[:8] + b"[" + data[9:], "corrupt safetensors header"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "its shape needs"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(load, damage, message, qwen):
    shard(qwen)
    path = qwen / "second.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"second\.safetensors.*{message}"):
        load(qwen)


@LOADERS
def test_a_missing_shard_is_named(load, qwen):
    shard(qwen)
    (qwen / "second.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"second\.safetensors is missing"):
        load(qwen)


@LOADERS
@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda folder: "../second.safetensors", rf"{INDEX}.*outside"),
        (lambda folder: "..\\second.safetensors", rf"{INDEX}.*outside"),
        (lambda folder: str(folder.parent / "second.safetensors"), rf"{INDEX}.*outside"),
        (lambda folder: "first.safetensors", rf"first\.safetensors is missing {EXPERT}"),
        (lambda folder: 7, rf"{INDEX}.*must be a string"),
    ],
)
def test_a_bad_index_entry_is_named(load, target, message, qwen):
    shard(qwen)
    shutil.copy(qwen / "second.safetensors", qwen.parent)
    index = json.loads((qwen / INDEX).read_text())
    index["weight_map"][EXPERT] = target(qwen)
    (qwen / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        load(qwen)


@LOADERS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": 4}, "expert 3 of 4 is missing"),
        ({"num_experts": 2}, r"safetensors.*experts\.2\..*there are 2 experts"),
        ({"num_experts": 10**12}, r"config\.json.*num_experts must be from 1 to 65536"),
        ({"num_hidden_layers": 10**12}, r"config\.json.*layers must be from 1 to 4096"),
        ({"num_experts": "3"}, r"config\.json.*num_experts must be an integer"),
        ({"num_experts": None}, r"config\.json.*num_experts.*missing"),
        ({"num_local_experts": 4}, r"config\.json.*contradicts"),
        ({"num_experts_per_tok": 4}, r"config\.json.*top_k"),
        ({"moe_intermediate_size": 96}, r"safetensors.*experts.*\[160, 96\]"),
        ({"shared_expert_intermediate_size": 8}, r"shared_expert\..*\[.*8.*\]"),
        ({"hidden_act": "mish"}, r"config\.json.*hidden_act 'mish'"),
        ({"model_type": "novel_moe"}, r"config\.json.*model_type 'novel_moe'"),
        ({"num_experts": 0}, r"config\.json.*has no experts"),
    ],
)
def test_a_config_at_odds_with_its_tensors_is_named(load, change, message, qwen):
    tiny.edit_config(qwen, **change)
    with pytest.raises(ValueError, match=message):
        load(qwen)


@LOADERS
@pytest.mark.parametrize(
    "name",
    ["experts.1.up_proj.bias", "experts.1.side_proj.weight", "experts.1.w3.weight", "gate.bias"],
)
def test_a_tensor_that_nothing_consumes_is_named(load, name, qwen):
    shape = (192,) if "bias" in name else (192, 160)
    tiny.edit_tensors(qwen, lambda t: t.update({f"model.layers.1.mlp.{name}": torch.ones(shape)}))
    with pytest.raises(ValueError, match=name):
        load(qwen)


@LOADERS
@pytest.mark.parametrize("name", ["experts.1.up_proj", "gate", "shared_expert_gate"])
def test_a_missing_tensor_is_named(load, name, qwen):
    tiny.edit_tensors(qwen, lambda tensors: tensors.pop(f"model.layers.1.mlp.{name}.weight"))
    with pytest.raises(ValueError, match=rf"missing.*{name[-4:]}|{name}\.weight is missing"):
        load(qwen)


@LOADERS
def test_the_zero_biases_that_gptq_writers_add_are_harmless(load, qwen):
    dialect = DIALECTS["gptq"]
    decoded = quantize_folder(
        qwen, dialect.config, lambda m: "mlp" in m and "_proj" in m and dialect.write
    )
    biases = {key.replace(".weight", ".bias"): torch.zeros(len(w)) for key, w in decoded.items()}
    expected = output(qwen)
    tiny.edit_tensors(qwen, lambda tensors: tensors.update(biases))
    assert "int4" in repr(load(qwen))
    assert torch.equal(output(qwen), expected)


def test_experts_beyond_the_last_layer_must_be_those_of_a_draft_head(qwen):
    tiny.edit_config(qwen, num_hidden_layers=1, layer_types=None)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*config has no use for it"):
        moe_core.hf.load_model(qwen)
    tiny.edit_config(qwen, num_nextn_predict_layers=1)
    assert len(moe_core.hf.load_model(qwen).model.layers) == 1


def test_models_and_layers_without_experts_and_wrong_names(qwen, tmp_path):
    with pytest.raises(ValueError, match=r"layer 2 is no MoE layer; those are \[0, 1\]"):
        load_moe_block(qwen, 2)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        load_moe_block(tmp_path / "absent", 0)
    with pytest.raises(FileNotFoundError, match=r"config\.json is missing"):
        load_moe_block(tmp_path, 0)
    (qwen / "model.safetensors").rename(qwen / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only safetensors files are read"):
        load_moe_block(qwen, 0)
    (qwen / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 8}))
    with pytest.raises(ValueError, match="this llama model has no experts"):
        load_moe_block(qwen, 0)


def test_a_config_alone_describes_a_model(tmp_path):
    config = {"model_type": "kimi_k2", "num_hidden_layers": 61, "first_k_dense_replace": 1}
    config |= {"n_routed_experts": 384, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    config |= {"hidden_size": 7168, "moe_intermediate_size": 2048, "torch_dtype": "float16"}
    (tmp_path / "kimi.json").write_text(json.dumps(config | {"routed_scaling_factor": 2.827}))
    description = describe_model(tmp_path / "kimi.json")
    problem = description.problem()
    assert description.layer_indices == tuple(range(1, 61))
    assert (problem.num_experts, problem.top_k, problem.dtype) == (384, 8, torch.float16)
    assert (problem.hidden_size, problem.intermediate_size) == (7168, 2048)
    _, weights = description.routing_method().apply(tiny.tokens(1, 384))
    assert weights.sum().item() == pytest.approx(2.827)


def test_a_user_can_register_a_family(qwen, monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    tiny.edit_config(qwen, norm_topk_prob=True)
    expected = output(qwen)
    tiny.edit_config(qwen, model_type="mine", norm_topk_prob=None, num_experts_per_tok=None, k=2)
    family = replace(
        get_family("qwen2_moe"),
        top_k=("k",),
        routing=lambda layer: RenormalizeMoeRoutingMethod(layer.top_k),
    )
    register_family("mine", family)
    assert torch.equal(output(qwen), expected)


@pytest.mark.parametrize("width", [16, 32], ids=["square gate_up", "square down"])
def test_qwen3_vl_is_read_in_the_orientation_of_its_release(width, tmp_path):
    text = tiny.CASES["qwen3_vl_moe"]["text_config"] | {"moe_intermediate_size": width}
    model, x = tiny.build("qwen3_vl_moe", text_config=text), tiny.tokens(2, 5, 32)
    model.save_pretrained(tmp_path)
    tiny.edit_tensors(tmp_path, lambda t: t.update({k: t[k].mT for k in t if ".experts." in k}))
    torch.testing.assert_close(load_moe_block(tmp_path, 1)(x), tiny.block_output(model, 1, x))
