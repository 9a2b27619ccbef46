"""The layer on a GPU that is not the current one: units, routing, moves, graphs and the probe."""

import copy

import pytest
import torch

from moe_core import ModelConfig, QuantConfig, create_moe
from moe_core import routing as r
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.layer import probe
from moe_core.testing import check_unit
from moe_core.testing.catalog import FORMATS
from tests.gpu.cases import trial_of
from tests.routing.test_methods import METHODS
from tests.stand_in import gpu
from tests.stand_in.support import captured, waits_of
from tests.support import layers
from tests.support.layers import E, H, assert_close, loop, randn, random_weights, routed_loop

pytestmark = pytest.mark.stand_in
GPU = "cuda:1"
UNITS = ["TritonFusedMoE", "CutlassFusedMoE", "DenseGEMMFusedMoE", "VanillaMoE"]


def build(*args, device=GPU, **options):
    return layers.build(*args, device=device, config={"probe_backends": False}, **options)


@pytest.mark.parametrize("unit", UNITS[1:])  # the interpreter is too slow for their larger calls
def test_the_kit_passes(unit):
    checks = ["values", "forward", "loading", "module", "borrowed", "capture", "eplb"]
    report = check_unit(unit, device=GPU, size="small", checks=checks, formats=["unquantized"])
    assert report.passed, report.describe()


@pytest.mark.parametrize("unit", UNITS[:2])
@pytest.mark.parametrize("weights", ["unquantized", "fp8_channel,activation_format=fp8"])
def test_a_graph_follows_a_reload_and_a_new_placement(unit, weights):
    trial = trial_of(unit, torch.device(GPU), f"dtype=bf16,format={weights},tokens=4")
    slots = MoeLoadBalancerConfig(trial.case.experts + 2)
    moe, inputs = trial.build(moe_load_balancer=slots), trial.batch.on(trial.device)
    trial.load(moe)
    graph, y = captured(lambda: moe.forward_routed(*inputs))
    expected = trial.expect(trial.batch, trial.load(moe, seed_offset=1))
    with MoeLoadBalancer(moe) as balancer:
        for placement in (moe.placement, moe.placement[::-1]):
            balancer.apply_placement({0: placement})
            y.zero_()
            graph.replay()
            trial.verify(y, expected)


@pytest.mark.parametrize("unit", UNITS)
def test_a_call_waits_only_if_its_unit_says_so(unit):
    moe = build(unit=unit, dtype=torch.bfloat16)
    x, logits = randn(5, H).to(GPU, torch.bfloat16), randn(5, E).to(GPU)
    weights, ids = logits.topk(2)
    for call in (moe, moe.forward_unfinalized, lambda x, _: moe.forward_routed(x, ids, weights)):
        waits = waits_of(lambda call=call: call(x, logits))
        assert bool(waits) == (unit == "VanillaMoE"), waits


TABLE, TOKEN_IDS = randn(9, 8).argsort()[:, :3], torch.tensor([4, 0, 8, 4, 1])


def hashed(row, logits):
    scores = torch.nn.functional.softplus(torch.tensor(logits)).sqrt()[TABLE[TOKEN_IDS[row]]]
    return TABLE[TOKEN_IDS[row]].tolist(), (scores / scores.sum()).tolist()


# Each with its definition, from a token's row and logits.
ROUTINGS = {
    **{name: (method, lambda _, z, f=f: f(z)) for name, (method, f) in METHODS.items()},
    "hashed": (r.DeepSeekV4MoeRoutingMethod(3, 1, 1, 1.0, None, lambda: TABLE), hashed),
    "static": (r.StaticMoeRoutingMethod(TABLE[:5]), lambda t, _: (TABLE[t].tolist(), [1] * 3)),
    "round robin": (
        r.LoadBalancedMoeRoutingMethod(3),
        lambda t, _: ([(3 * t + k) % 8 for k in range(3)], [1] * 3),
    ),
}


@pytest.mark.parametrize("unit", ["TRITON", "DENSEGEMM"])
@pytest.mark.parametrize("name", ROUTINGS)
def test_every_routing_method_can_be_captured(name, unit):
    (method, define), weights = ROUTINGS[name], random_weights(8)
    moe = build(weights, copy.deepcopy(method), unit=unit)
    x, logits, tokens = randn(5, H).to(GPU), randn(5, 8).to(GPU), TOKEN_IDS.to(GPU)
    graph, y = captured(lambda: moe(x, logits, input_ids=tokens))
    logits.copy_(new := randn(5, 8, seed=1))
    graph.replay()
    ids, scores = map(torch.tensor, zip(*map(define, range(5), new.tolist()), strict=True))
    assert_close(y.cpu(), loop(weights, x.cpu(), ids, scores))


def test_a_bias_on_the_host_makes_a_call_wait_only_when_it_has_changed():
    bias, x, logits = torch.zeros(E), randn(3, H).to(GPU), randn(3, E).to(GPU)
    moe = build(routing=r.MiniMaxM2MoeRoutingMethod(2, E, lambda: bias))
    with torch.inference_mode():
        assert not waits_of(lambda: [moe(x, logits), moe(x, logits)])
    graph, replayed = captured(lambda: moe(x, logits))
    bias.data[4:] = 10
    assert len(waits_of(lambda: [moe(x, logits), moe(x, logits)])) == 1
    graph.replay()
    scores = logits.cpu()[:, 4:].sigmoid()
    ids, scores = torch.tensor([[4, 5]] * 3), scores / scores.sum(dim=1, keepdim=True)
    for y in (replayed, moe(x, logits), captured_copy(moe, x, logits)):
        assert_close(y.cpu(), loop(random_weights(), x.cpu(), ids, scores))


def test_a_new_bias_for_one_gpu_leaves_what_another_has_yet_to_read():
    bias = torch.zeros(E)
    method = r.MiniMaxM2MoeRoutingMethod(2, E, lambda: bias)

    def read(device):
        return method.held("e_score_correction_bias", torch.device(device))

    read("cuda:0")
    graph, queued = captured(lambda: read(GPU))
    bias += 1
    assert read("cuda:0").tolist() == [1] * E
    graph.replay()
    assert queued.tolist() == [0] * E


def captured_copy(moe, *inputs):
    twin = copy.deepcopy(moe)
    graph, y = captured(lambda: twin(*inputs))
    graph.replay()
    return y


def test_a_layer_moves_between_devices_and_chooses_its_unit_again():
    moe, x, logits = build(device="cpu"), randn(3, H), randn(3, E)
    for device in ("cuda:0", GPU, "cpu", GPU):
        for layer in (moe.to(device), copy.deepcopy(moe)):
            assert (layer.resolution.winner == "TritonFusedMoE") == (device != "cpu")
            y = layer(x.to(device), logits.to(device))
            assert y.device == torch.device(device)
            assert_close(y.cpu(), routed_loop(random_weights(), x, logits))
    with pytest.raises(ValueError, match="x is on cuda:0"):
        moe(x.cuda(), logits.cuda())


def test_a_layer_from_the_meta_device_takes_a_state_dict_from_another_gpu():
    source, x, logits = build(device="cuda:0"), randn(3, H), randn(3, E)
    moe = copy.deepcopy(source).to("meta").to_empty(device=GPU)
    moe.load_state_dict(source.state_dict())
    assert_close(moe(x.to(GPU), logits.to(GPU)).cpu(), routed_loop(random_weights(), x, logits))


def test_a_compiled_layer_under_autocast_on_a_side_stream():
    moe, x, logits = build(), randn(3, H), randn(3, E)
    inputs, side = (x.to(GPU), logits.to(GPU)), torch.cuda.Stream(GPU)
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True)
    side.wait_stream(torch.cuda.current_stream(GPU))
    with torch.cuda.stream(side), torch.autocast("cuda", torch.bfloat16):
        assert_close(compiled(*inputs).cpu(), routed_loop(random_weights(), x, logits))


def probed(unit="AUTO", name="unquantized", activations=None):
    quant = QuantConfig(weight_format=FORMATS[name], activation_format=activations)
    config = ModelConfig(moe_backend=unit, quant_config=quant, moe_max_num_tokens=5)
    method = r.RenormalizeMoeRoutingMethod(2)
    return create_moe(method, 3, 32, 32, torch.bfloat16, device=GPU, model_config=config)


@pytest.fixture
def no_verdicts(monkeypatch):
    monkeypatch.setattr(probe, "_verdicts", {})


@pytest.mark.parametrize(
    "settings",
    [
        *(("AUTO", name) for name in FORMATS if "-" not in name or "zero-order-prescale" in name),
        ("AUTO", "fp8_block", "fp8"),
        ("CUTLASS", "unquantized"),
        ("CUTLASS", "fp8_channel", "fp8"),
        ("DENSEGEMM", "unquantized"),
    ],
    ids=" ".join,
)
def test_the_probe_passes_our_units(settings):
    assert probed(*settings).backend.family == settings[0].replace("AUTO", "TRITON")


def test_the_probe_refuses_kernels_that_write_nothing(no_verdicts):
    with gpu.kernels_skipped():
        assert probed().resolution.winner == "CutlassFusedMoE"


def test_an_error_in_the_probes_own_work_is_raised_and_not_remembered(no_verdicts):
    def fail(*_):
        raise ArithmeticError

    for part in ("_random_expert", "load_slots", "route_in_torch"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(probe, part, fail)
            with pytest.raises(ArithmeticError, match="probe_backends=False"):
                probed()
    assert probed().resolution.winner == "TritonFusedMoE"
