"""Counting load, and moving experts while a model runs."""

import gc
import json
import logging
import weakref

import pytest
import torch

from moe_core import ModelConfig, QuantConfig, create_moe
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.eplb import support as s
from tests.support.layers import UNITS, randn


def loads(balancer, layer=0):
    return balancer.report().layers[layer].expert_loads


def test_the_window_decays_and_leaves_out_warm_up_and_dummy_steps():
    layers = s.model()
    s.check(layers)
    with MoeLoadBalancer(layers, decay=0.5, warmup_steps=1) as balancer:
        for experts, is_dummy in (([5], False), ([0, 1], False), ([4], True), ([1, -1], False)):
            s.check(layers, experts, tokens=8)
            balancer.step(is_dummy=is_dummy)
        assert loads(balancer) == [2, 2 + 8, 0, 0, 0, 0]


def test_load_is_recorded_with_balancing_off_and_across_inference_mode():
    with torch.inference_mode():
        layers = s.model(slots=None)
        balancer = MoeLoadBalancer(layers, decay=1)
        s.check(layers, [2, 3], tokens=4)
        balancer.step()
    s.check(layers, [2], tokens=1)
    balancer.step()
    assert loads(balancer) == [0, 0, 6, 4, 0, 0]
    with pytest.raises(ValueError, match="layer 0 was built without moe_load_balancer"):
        balancer.apply_placement({0: [5, 4, 3, 2, 1, 0]})


def _count_padded():
    layers = s.model()
    with MoeLoadBalancer(layers) as balancer:
        x, ids, weights = s.routed([s.rank()], tokens=8)
        layers[0].forward_routed(x, ids, weights, all_rank_num_tokens=[3, 8], use_dp_padding=True)
        balancer.step()
        return loads(balancer)


def test_padding_is_not_load(ranks):
    assert ranks(2).run(_count_padded) == [[6, 16, 0, 0, 0, 0]] * 2


def _report_of_three_layers(dp):
    layers = s.model(3, slots=None, dp=dp)
    with MoeLoadBalancer(layers) as balancer:
        s.check(layers, [0, 3, 4, 5], tokens=10 if dp else 20)
        balancer.step()
        return json.loads(json.dumps(balancer.report().to_dict()))


@pytest.mark.parametrize("dp", [True, False])
def test_balance_is_reported_for_each_layer_over_its_ranks(ranks, dp):
    first, second = ranks(2).run(_report_of_three_layers, dp)
    assert first == second
    assert [layer["rank_loads"] for layer in first["layers"]] == [[10, 30]] * 3
    assert [layer["balance"] for layer in first["layers"]] == pytest.approx([2 / 3] * 3)


def _follow_the_load(layout):
    main, draft = s.model(3, updates=2, **layout), s.model(1, updates=2, **layout)
    layers, history = [*main, *draft], []
    with MoeLoadBalancer(main, draft, decay=0.3) as balancer:
        for hot in ([0, 1, 2], [0, 4]):
            for _ in range(6):
                s.check(layers, hot, tokens=24)
                before = s.placements(layers)
                balancer.step()
                balancer.wait()
                history.append(s.placements(layers))
                assert sum(a != b for a, b in zip(before, history[-1], strict=True)) <= 2
            report = balancer.report()
            assert min(layer.balance for layer in report.layers) > 0.9
    s.check(layers)
    assert [(x.model, x.layer_idx) for x in report.layers] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert report.layer_updates >= 4 and report.background_seconds > 0
    return history


@pytest.mark.parametrize(("size", "layout"), [(2, {}), (2, {"dp": False}), (4, {"tp": 2})])
def test_two_models_follow_a_changing_load(ranks, size, layout):
    first, *others = ranks(size).run(_follow_the_load, layout)
    assert all(history == first for history in others)


def _move_scales(unit):
    """Expert e has weight scale 2^e, input scale e + 1 and bias e."""
    config = ModelConfig(
        moe_backend=unit,
        mapping=s.mapping(),
        quant_config=QuantConfig(quant_algo="FP8"),
        moe_load_balancer=MoeLoadBalancerConfig(4),
    )
    routing = RenormalizeMoeRoutingMethod(2)
    moe = create_moe(routing, 4, 32, 32, torch.float32, model_config=config, bias=True)
    weights = {}
    for e in range(4):
        for n, name in enumerate(("w1", "w2", "w3")):
            weights[f"{e}.{name}.weight"] = randn(32, 32, seed=3 * e + n).to(torch.float8_e4m3fn)
            weights[f"{e}.{name}.weight_scale"] = torch.tensor(2.0**e)
            weights[f"{e}.{name}.input_scale"] = torch.tensor(e + 1.0)
            weights[f"{e}.{name}.bias"] = torch.full((32,), float(e))
    moe.load_weights(weights)
    inputs = randn(4, 32), torch.arange(4)[:, None], torch.ones(4, 1)
    before = moe.forward_routed(*inputs)
    addresses = [tensor.data_ptr() for tensor in moe.backend.weights.values()]
    with MoeLoadBalancer(moe) as balancer:
        for placement in ([2, 3, 1, 0], [3, 2, 0, 1], [0, 2, 3, 1]):
            balancer.apply_placement({0: placement})
            assert moe.placement == placement
            assert moe.forward_routed(*inputs).equal(before)
    assert addresses == [tensor.data_ptr() for tensor in moe.backend.weights.values()]
    for key, tensor in moe.state_dict().items():
        assert key not in weights or tensor.float().flatten().equal(weights[key].float().flatten())


@pytest.mark.parametrize("unit", UNITS)
def test_scales_and_biases_move_with_their_expert(ranks, unit):
    ranks(2).run(_move_scales, unit)


def _bytes_of_a_move():
    layers = s.model(assignments={0: [0, 1, 2, 3, 2, 3, 4, 5]})
    with MoeLoadBalancer(layers) as balancer:
        balancer.apply_placement({0: torch.tensor([1, 0, 5, 5, 2, 3, 4, 0])})
        s.check(layers)
        report = balancer.report()
    local_bytes = sum(tensor.nbytes for tensor in layers[0].backend.weights.values())
    return report.experts_moved, report.bytes_moved / (local_bytes / 4)


def test_only_experts_that_a_rank_lacks_travel(ranks):
    assert ranks(2).run(_bytes_of_a_move) == [(2, 2)] * 2


def _suspend_on_one_rank():
    layers = s.model(updates=1)
    start = s.placements(layers)
    with MoeLoadBalancer(layers) as balancer:
        if s.rank() == 1:
            balancer.suspend()
        for _ in range(3):
            s.check(layers, [1, 2])
            balancer.step()
            balancer.wait()
        assert s.placements(layers) == start and loads(balancer)[1] > 0
        balancer.resume()
        balancer.step()
        balancer.wait()
        assert s.placements(layers) != start


def test_updates_can_be_suspended(ranks):
    ranks(2).run(_suspend_on_one_rank)


def _own_policy(hot, is_dummy):
    calls = []

    def reverse(loads, num_slots, num_ranks, *, current):
        calls.append((loads.shape, num_slots, num_ranks))
        return current.flip(1)

    layers = s.model(updates=1)
    with MoeLoadBalancer(layers, policy=reverse, interval=3) as balancer:
        for _ in range(5):
            s.check(layers, hot, tokens=12)
            balancer.step(is_dummy=is_dummy)
            balancer.wait()
    return calls, layers[0].placement


def test_the_policy_can_be_replaced_and_is_asked_only_about_real_imbalance(ranks):
    start = [0, 1, 2, 3, 3, 4, 5, 0]
    assert ranks(2).run(_own_policy, [1, 2], False) == [
        ([((1, 6), 8, 2)], start[::-1]),
        ([], start[::-1]),
    ]
    assert ranks(2).run(_own_policy, [1, 2], True) == [([], start)] * 2
    assert ranks(2).run(_own_policy, [1, 4], False) == [([], start)] * 2


def test_a_placement_goes_to_each_model_with_that_layer_unless_one_is_named(caplog):
    main, draft = s.model(2, slots=6), s.model(1, slots=6)
    ordered, reverse = list(range(6)), list(range(6))[::-1]
    with MoeLoadBalancer(main, draft) as balancer, caplog.at_level(logging.INFO, "moe_core.eplb"):
        balancer.apply_placement({0: reverse})
        balancer.apply_placement({0: ordered}, model=1)
        for bad, message in (({7: reverse}, "no layer 7"), ({1: reverse, 0: [0]}, "layer 0 lists")):
            with pytest.raises(ValueError, match=message):
                balancer.apply_placement(bad)
    assert s.placements([*main, *draft]) == [reverse, ordered, ordered]
    assert caplog.text.count("layer 0: 0 experts changed rank") == 3
    s.check([*main, *draft])


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (list, {}, "at least one model"),
        (lambda: [torch.nn.Linear(1, 1)], {}, "holds no ConfigurableMoE"),
        (lambda: [s.model() + s.model()], {}, "two layers have layer_idx 0"),
        (lambda: [s.model()], {"decay": 1.5}, "decay must be from 0 to 1"),
        (lambda: [s.model()], {"timeout": 0}, "timeout must be a positive"),
        (lambda: [s.model()], {"interval": 0}, "interval must be from 1"),
    ],
)
def test_bad_arguments_are_named(models, options, message):
    with pytest.raises(ValueError, match=message):
        MoeLoadBalancer(*models(), **options)


def test_a_new_balancer_closes_the_old_and_a_closed_one_frees_the_model():
    layers = s.model(updates=1)
    first, second = MoeLoadBalancer(layers), MoeLoadBalancer(layers)
    with pytest.raises(RuntimeError, match="closed"):
        first.step()
    second.step()
    second.close()
    layer = weakref.ref(layers[0])
    del layers
    gc.collect()
    assert layer() is None
