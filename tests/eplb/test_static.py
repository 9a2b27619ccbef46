"""Placements given in a config, and the way of tokens to replicas."""

import copy

import pytest
import torch
import torch.distributed as dist

from moe_core import Mapping, ModelConfig
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.store.slots import SlotTable
from tests.eplb import support as s

YAML = "num_slots: 8\ninitial_global_assignments:\n  0: [5, 4, 3, 0, 2, 1, 0, 5]\n"
PLACEMENT = [5, 4, 3, 0, 2, 1, 0, 5]


def table(config, experts, layout):
    group = dist.group.WORLD if dist.is_initialized() else None
    return SlotTable(config, 0, experts, layout, torch.device("cpu"), group)


@pytest.mark.parametrize(
    "text",
    [
        YAML,
        YAML.replace("0:", "'0':"),
        YAML.replace("8", '"8"').replace("4,", '"4",'),
        "\ufeff# edited\r\n" + YAML.replace("\n", "  # note\r\n"),
        "ep_size: 2\nlayer_updates_per_iter: 0\n" + YAML,
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "placement.yaml").write_bytes(text.encode())
    assert ModelConfig.from_yaml(path).moe_load_balancer == MoeLoadBalancerConfig(8, {0: PLACEMENT})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4, ", "", "layer 0 lists 7 slots, but num_slots is 8"),
        ("4, ", "5, ", "layer 0 has no slot for expert 4"),
        ("4, ", "-4, ", "layer 0, slot 1: there is no expert -4"),
        ("4, ", "4.5, ", "initial_global_assignments.0.1"),
        ("  0:", "  '00': [0]\n  0:", "names layer 0 twice"),
        ("num_slots", "num_slot", "num_slot"),
        (YAML, "# empty", "holds no settings"),
    ],
)
def test_a_bad_edit_names_the_file_and_the_layer(tmp_path, old, new, message):
    (path := tmp_path / "placement.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(ValueError, match=f"placement.yaml.*{message}"):
        MoeLoadBalancerConfig.from_yaml(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assignments": {0: [0, 1, 2, 3, 4, 0, 1, 2]}}, "layer 0 has no slot for expert 5"),
        ({"assignments": {0: [0, 1, 2, 3, 4, 5, 6, 0]}}, "layer 0, slot 6: there is no expert 6"),
        ({"assignments": {1: PLACEMENT}}, "no entry for layer 0"),
        ({"slots": 4}, "4 slots cannot hold 6 experts"),
    ],
)
def test_a_placement_that_does_not_fit_the_model_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        s.model(**options)


def test_spare_slots_start_with_the_next_ranks_experts():
    layout = Mapping(3, 0, tp_size=3, moe_ep_size=3)
    assert table(MoeLoadBalancerConfig(9), 7, layout).placement == [0, 1, 2, 2, 3, 4, 4, 5, 6]


def test_replicas_share_evenly_even_when_routing_is_periodic():
    slots = table(MoeLoadBalancerConfig(6, {0: [0, 1, 0, 1, 0, 2]}), 3, Mapping())
    ids = torch.tensor([[0, -1], [1, 2]] * 6, dtype=torch.int32)
    chosen = slots.to_slots(ids)
    assert torch.tensor([*slots.placement, -1])[chosen].equal(ids.long())
    assert chosen[chosen >= 0].bincount().tolist() == [2, 3, 2, 3, 2, 6]
    assert slots.to_slots(ids).equal(chosen)


def test_a_traced_graph_counts_and_follows_a_new_placement():
    """Tracing with fake tensors fails on anything that would make the host wait."""
    from torch.fx.experimental.proxy_tensor import make_fx

    slots = table(MoeLoadBalancerConfig(4, {0: [0, 1, 2, 0]}), 3, Mapping())
    ids = torch.tensor([[0, 1], [2, 1]], dtype=torch.int32)
    trace = make_fx(lambda i: slots.to_slots(i), tracing_mode="fake", _allow_non_fake_inputs=True)
    graph = trace(ids)
    slots.take_counts()
    slots.place([1, 2, 1, 0])
    assert graph(ids).tolist() == [[3, 2], [1, 0]]
    assert slots.take_counts().tolist() == [1, 2, 1]


def _split_slots(dp):
    config = MoeLoadBalancerConfig(4, {0: [0, 1, 0, 2]}, split_tokens=True)
    ids = [[0] * 3 + [1] * 6 + [-1], [0] * 5 + [2] * 2]
    own = torch.tensor(ids[s.rank()] if dp else ids[0] + ids[1], dtype=torch.int32)
    return table(config, 3, s.mapping(dp=dp)).to_slots(own[:, None])[:, 0].tolist()


def test_split_tokens_levels_the_ranks(ranks):
    """Expert 0 has 8 tokens, on ranks that have 6 and 2 of other experts."""
    expected = [[0, 0, 2] + [1] * 6 + [-1], [2] * 5 + [3] * 2]
    assert ranks(2).run(_split_slots, True) == expected
    assert ranks(2).run(_split_slots, False) == [expected[0] + expected[1]] * 2


def _run_replicas(options):
    layers = s.model(assignments={0: PLACEMENT}, **options)
    assert layers[0].placement == PLACEMENT
    for tokens in (9, 1, 0):
        s.check(layers, tokens=tokens * (1 + s.rank()) if options["dp"] else tokens)
    s.check(layers, [0, 5], tokens=7 * s.rank() if options["dp"] else 7)


@pytest.mark.parametrize(("size", "tp"), [(2, 1), (4, 2)])
@pytest.mark.parametrize("dp", [True, False])
@pytest.mark.parametrize("split", [True, False])
def test_replicas_give_the_same_answer(ranks, size, tp, dp, split):
    ranks(size).run(_run_replicas, {"dp": dp, "split": split, "tp": tp})


def test_copies_casts_and_state_dicts_keep_a_moved_placement():
    layers = s.model()
    with MoeLoadBalancer(layers) as balancer:
        balancer.apply_placement({0: PLACEMENT})
        copied = copy.deepcopy(layers)
        balancer.apply_placement({0: PLACEMENT[::-1]})
    assert copied[0].placement == PLACEMENT
    s.check(copied)
    assert copied.bfloat16()[0].placement == PLACEMENT
    plain = s.model(slots=None)
    plain[0].load_weights(s.weights_of(0, seed=1))
    plain.load_state_dict(layers.state_dict())
    s.check(plain)
