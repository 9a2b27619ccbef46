import dataclasses
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from moe_core.bench import RoutingTrace, record_routing, replay_routing
from tests.support.layers import E, H, K, assert_close, build, loop, randn, random_weights

STORED = Path(__file__).parents[1] / "stored" / "routing_v1.safetensors"


def two_layers():
    return nn.ModuleList(build(random_weights(seed=i), layer_idx=i) for i in (0, 5))


def recorded(model, sizes=(3, 0, 1)):
    with record_routing(model) as trace:
        outputs = [moe(randn(n, H), randn(n, E, seed=n)) for n in sizes for moe in model]
    return trace, outputs


def test_a_replay_gives_the_recorded_bits_whatever_the_logits(tmp_path):
    model = two_layers()
    trace, outputs = recorded(model)
    assert trace.layers[5].call_sizes == (3, 0, 1)
    assert torch.equal(trace.layers[5].ids[:3].long(), randn(3, E, seed=3).topk(K).indices)
    trace.save(tmp_path / "é routing")
    with replay_routing(model, RoutingTrace.load(tmp_path / "é routing")):
        again = [moe(randn(n, H), -randn(n, E, seed=n)) for n in (3, 0, 1) for moe in model]
    assert all(map(torch.equal, outputs, again))
    assert not torch.equal(model[0](randn(3, H), -randn(3, E, seed=3)), outputs[0])


def test_a_run_that_departs_from_its_recording_is_stopped():
    model = two_layers()
    trace, _ = recorded(model, sizes=(3,))
    with replay_routing(model, trace):
        with pytest.raises(ValueError, match="layer 0 has 2 tokens, and was recorded with 3"):
            model[0](randn(2, H), randn(2, E))
        model[1](randn(3, H), randn(3, E))
        with pytest.raises(ValueError, match="layer 5 is called more often than the 1 times"):
            model[1](randn(3, H), randn(3, E))


def test_a_recording_of_another_model_is_refused():
    trace, _ = recorded(two_layers())
    with pytest.raises(ValueError, match="no layer 1"), replay_routing(build(layer_idx=1), trace):
        pass
    trace.layers[0] = dataclasses.replace(trace.layers[0], num_experts=E + 1)
    with pytest.raises(ValueError, match=f"takes {K} of {E}"), replay_routing(build(), trace):
        pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Linear(2, 2), "holds no"),
        (lambda: nn.ModuleList([build(), build()]), "two layers"),
    ],
)
def test_layers_must_be_there_and_be_told_apart(model, message):
    with pytest.raises(ValueError, match=message), record_routing(model()):
        pass


def test_a_failed_run_keeps_what_was_recorded():
    moe = build()
    with pytest.raises(KeyError), record_routing(moe) as trace:
        moe(randn(2, H), randn(2, E))
        raise KeyError
    assert trace.layers[0].call_sizes == (2,)


def test_the_stored_version_1_replays():
    weights = random_weights()
    moe = build(weights)
    with replay_routing(moe, RoutingTrace.load(STORED)):
        y = moe(randn(2, H), torch.zeros(2, E))
    ids, scores = torch.tensor([[3, 1], [0, -1]]), torch.tensor([[0.75, 0.25], [1.0, 0.0]])
    assert_close(y, loop(weights, randn(2, H), ids, scores))


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"version": "2"}, "has version 2"),
        ({}, {"format": "pt"}, "not a moe-core routing file"),
        ({"0.ids": torch.full((2, 2), 99, dtype=torch.int32)}, {}, "outside"),
        ({"0.call_sizes": torch.tensor([5])}, {}, "do not add up"),
        ({"0.weights": torch.ones(2, 3)}, {}, "must both be"),
        ({"1.ids": torch.ones(2)}, {}, "1.num_experts"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, tensors, metadata, message):
    path = tmp_path / "damaged"
    header = {"format": "moe-core routing", "version": "1"} | metadata
    save_file(load_file(STORED) | tensors, path, header)
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        RoutingTrace.load(path)


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "short").write_bytes(STORED.read_bytes()[:-4])
    with pytest.raises(ValueError, match="short"):
        RoutingTrace.load(tmp_path / "short")
