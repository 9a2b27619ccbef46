"""What can be done with a model from a GGUF file."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from moe_backends.cpu.dense import format_of
from moe_contracts import MixedFormat
from moe_core import ModelConfig
from moe_core.checkpoint import load_moe_block
from moe_core.config import MoeLoadBalancerConfig
from moe_core.dialects.ggml import GGML_FORMATS
from moe_core.hf import load_model
from tests.bench.conftest import bench  # noqa: F401
from tests.checkpoint import tiny
from tests.cli.test_explain import explain  # noqa: F401
from tests.gguf import writing
from tests.gguf.writing import SIZE, TOKENS, assert_same_logits, logits
from tests.hf.test_generate import generate
from tests.support.ranks import mapping


def test_types_differ_by_projection_and_by_layer(qwen3, file):
    model = load_model(file, torch.float32)
    assert_same_logits(model, qwen3[1])
    q4, q5, q6 = (GGML_FORMATS[f"Q{bits}_K"] for bits in (4, 5, 6))
    found = [layer.mlp.experts.layer.problem.weight_format for layer in model.model.layers]
    assert found == [MixedFormat(w1=q4, w3=q4, w2=q6), MixedFormat(w1=q4, w3=q5, w2=q4)]
    assert format_of(model.lm_head.weight.source.matrix) == q6
    assert load_model(file).dtype == torch.bfloat16


def test_a_state_dict_moves_between_units(file, tmp_path):
    source, target = (
        load_moe_block(file, 0, torch.float32, None, ModelConfig(moe_backend=backend)).experts
        for backend in ("CPU", "VANILLA")
    )
    expected = {key: tensor.clone() for key, tensor in target.state_dict().items()}
    target.load_state_dict({key: tensor.roll(1) for key, tensor in expected.items()})
    torch.save(source.state_dict(), tmp_path / "state")
    target.load_state_dict(torch.load(tmp_path / "state"))
    torch.testing.assert_close(dict(target.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "recipe", [writing.RECIPE, {"": "Q4_0", "ffn_down": "Q8_0"}], ids=["k-quants", "plain"]
)
def test_a_saved_model_reopens_bit_for_bit(recipe, tmp_path):
    model = load_model(writing.write(tmp_path / "tiny.gguf", writing.qwen3(recipe)[0]))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))


def test_transformers_refuses_saved_block_integers_and_we_refuse_a_later_layout(file, tmp_path):
    load_model(file).save_pretrained(folder := tmp_path / "saved")
    with pytest.raises(ValueError, match="block_int"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("block-int-1", "block-int-2"))
    with pytest.raises(ValueError, match="block-int-2"):
        load_model(folder)


def test_block_integers_that_version_1_saved_still_open():
    """The logits are transformers', on the dequantized weights."""
    stored = Path(__file__).parents[1] / "stored"
    expected = load_file(stored / "block_int_v1_logits.safetensors")["logits"]
    torch.testing.assert_close(logits(load_model(stored / "block_int_v1"))[0, -1], expected)


def logits_on_ranks(path, ep, slots):
    balancer = slots and MoeLoadBalancerConfig(num_slots=slots, layer_updates_per_iter=1)
    config = ModelConfig(mapping=mapping(ep, dp=False), moe_load_balancer=balancer)
    return logits(load_model(path, torch.float32, model_config=config))


@pytest.mark.parametrize(("kind", "ep", "slots"), [("Q4_K", 2, 6), ("Q5_1", 1, None)])
def test_ranks_share_the_experts(ranks, tmp_path, kind, ep, slots):
    tensors, expected = writing.qwen3({"": "Q6_K", "ffn_down": kind})
    path = writing.write(tmp_path / "tiny.gguf", tensors)
    for found in ranks(2).run(logits_on_ranks, path, ep, slots):
        torch.testing.assert_close(found, logits(expected), rtol=1e-4, atol=1e-4)


def test_generate_takes_the_tokenizer_and_the_template_from_the_file(qwen3, file):
    ids = torch.tensor([[1, 2, TOKENS.index("c"), 0]])
    expected = qwen3[1].generate(ids, max_new_tokens=8)[0, 4:].tolist()
    for model in ([file], [file.parent, "--gguf-file", file.name]):
        result = generate(*model, "--dtype", "float32", "--json", prompt="abc")
        assert json.loads(result.stdout)["token_ids"] == expected


def test_explain(explain, file):  # noqa: F811
    code, out = explain(file, "--device", "cpu", "--json")
    report = json.loads(out)
    assert (code, report["winner"]) == (0, "CpuFusedMoE")
    assert report["problem"]["weight_format"].startswith("MixedFormat(w1=BlockIntFormat(bits=4")


def test_bench(bench, file):  # noqa: F811
    report = bench(model=str(file), dtype="float32")
    assert "dummy" not in report.conditions["model"]
    assert report.rows


def test_experts_of_the_first_mixtral_files_lie_one_by_one(qwen3, tmp_path):
    tensors = {}
    for name, (data, kind) in qwen3[0].items():
        if "_exps" in name:
            tensors |= {name.replace("_exps", f".{i}"): (one, kind) for i, one in enumerate(data)}
        else:
            tensors[name] = data, kind
    block = load_moe_block(writing.write(tmp_path / "t.gguf", tensors), 0, torch.float32)
    x = tiny.tokens(1, 5, SIZE)
    torch.testing.assert_close(block(x), tiny.block_output(qwen3[1], 0, x))
