"""The benchmark on saved models, and beside transformers."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moe_core.bench import RoutingTrace
from tests.bench.small import AS_PUBLISHED
from tests.checkpoint import tiny

WORDS = [f"w{i}" for i in range(tiny.VOCABULARY)]
TRANSFORMERS = ("eager", "grouped_mm", "batched_mm")


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("tiny"), tiny.build("mixtral", intermediate_size=32)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder, model


def test_the_recorded_routing_is_that_of_transformers(bench, mixtral, tmp_path):
    (folder, model), text, path = mixtral, tmp_path / "text", tmp_path / "routing"
    text.write_text("w5 w9\r\nw33 w4", encoding="utf-8-sig")
    steps = []
    for _ in range(2):
        bench(
            lambda _, step: steps.append(step), model=str(folder), text_file=text, record_file=path
        )
    assert sum("Running the model" in step for step in steps) == 1  # then it is cached

    logits = model(torch.tensor([[5, 9, 33, 4]]), output_router_logits=True).router_logits
    trace = RoutingTrace.load(path)
    for index, layer in trace.layers.items():
        assert torch.equal(layer.ids.long(), logits[index].topk(layer.ids.shape[1]).indices)
    replayed = bench(model=str(folder / "config.json"), replay_file=path, layer_indices=None)
    assert "dummy weights" in replayed.conditions["model"]
    assert replayed.conditions["routing"] == f"replayed from {path}"
    with pytest.raises(ValueError, match="was recorded with"):
        bench(model="E=5,K=1,H=8,I=8", replay_file=path)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_transformers_and_the_plugin_agree_with_the_reference(bench, family, tmp_path):
    tiny.build(family, intermediate_size=32, **AS_PUBLISHED).save_pretrained(tmp_path)
    report = bench(model=str(tmp_path), dtype="float32", peers=("plugin", *TRANSFORMERS))
    assert "real weights" in report.conditions["model"]
    assert "no tokenizer" in report.conditions["routing"]
    ours, plugin, *peers = report.rows
    assert (plugin.candidate, plugin.is_peer) == ("plugin", False)
    assert ours.ratios == {peer.candidate: pytest.approx(peer.ms / ours.ms) for peer in peers}
    assert tuple(ours.ratios) == TRANSFORMERS


@pytest.mark.parametrize(
    ("family", "layer", "balance", "method", "is_forced"),
    [
        ("olmoe", 1, "NotModified", "Default", False),
        ("phimoe", 1, "NotModified", "SparseMixer", False),
        ("llama4_text", 1, "Balanced", "Llama4Renormalize", False),
        ("deepseek_v2", 1, "NotModified", "TopK", False),
        ("deepseek_v3", 1, "NotModified", "TopK", False),
        ("nemotron_h", 1, "Balanced", "TopK", True),  # ids of both groups, where it keeps one
        ("deepseek_v4", 0, "NotModified", "DeepSeekV4", True),  # a hashed layer
        ("deepseek_v4", 1, "NotModified", "DeepSeekV4", False),
    ],
)
def test_the_timed_layer_routes_by_the_models_own_method(
    bench, tmp_path, family, layer, balance, method, is_forced
):
    tiny.build(family).save_pretrained(tmp_path)
    report = bench(model=tmp_path / "config.json", layer_indices=layer, balance_method=balance)
    # The reference has that method's weights, so a softmax over the winners would fail the check.
    assert len(report.rows) == 1
    assert report.conditions["method"].startswith(f"{method}MoeRoutingMethod")
    assert ("a hook" in report.conditions["method"]) == is_forced


def test_real_weights_are_rounded_to_a_format(bench, mixtral):
    report = bench(model=str(mixtral[0]), formats="unquantized,int4", layer_indices=1)
    assert report.conditions["routing"] == "the model's own, on built-in text"
    assert [row.format for row in report.rows] == ["bfloat16", "int4"]


def test_a_layer_that_the_model_lacks(bench, mixtral):
    with pytest.raises(ValueError, match="layer 77 is no MoE layer"):
        bench(model=str(mixtral[0]), layer_indices=77)


@pytest.mark.granite
def test_granite_on_its_own_routing(bench):
    report = bench(model="ibm-granite/granite-3.1-1b-a400m-instruct", tokens=8, peers="grouped_mm")
    assert report.conditions["routing"] == "the model's own, on built-in text"
    assert [row.candidate for row in report.rows] == ["CpuFusedMoE", "grouped_mm"]
