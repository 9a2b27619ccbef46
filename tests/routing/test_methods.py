import copy
import math

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from moe_core import create_moe
from moe_core import routing as r
from tests.support.layers import UNITS, build, randn, random_weights

NAN, INF = math.nan, math.inf
BIAS = randn(8, seed=3) / 2


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def softmax(zs):
    return [math.exp(z) / sum(map(math.exp, zs)) for z in zs]


def best(keys, k, among=None):
    return sorted(among or range(len(keys)), key=lambda e: (-keys[e], e))[:k]


def normalized(scores, ids, factor=1.0):
    return ids, [factor * scores[e] / sum(scores[i] for i in ids) for e in ids]


def picked(scores, k=3):
    return best(scores, k), [scores[e] for e in best(scores, k)]


def biased(scores, factor=1.0):
    return normalized(
        scores, best([s + b for s, b in zip(scores, BIAS.tolist(), strict=True)], 3), factor
    )


def sigmoids(z):
    return [sigmoid(v) for v in z]


def root_softplus(z):
    return [math.sqrt(math.log1p(math.exp(v))) for v in z]


def deepseek_v3(z):
    s = sigmoids(z)
    c = [v + b for v, b in zip(s, BIAS.tolist(), strict=True)]
    groups = best([sum(sorted(c[g * 2 : g * 2 + 2])[-2:]) for g in range(4)], 2)
    return normalized(s, best(c, 3, [e for e in range(8) if e // 2 in groups]), 2.5)


def deepseek_v2(z):
    p = softmax(z)
    groups = best([max(p[g * 2 : g * 2 + 2]) for g in range(4)], 2)
    ids = best(p, 3, [e for e in range(8) if e // 2 in groups])
    return ids, [16 * p[e] for e in ids]


def sparse_mixer(z):
    left, ids, weights = list(range(8)), [], []
    for _ in range(3):
        (winner,) = best(z, 1, left)
        m = z[winner]
        near = [e for e in left if (m - z[e]) / max(abs(z[e]), m) <= 0.6]
        ids.append(winner)
        weights.append(math.exp(m) / sum(math.exp(z[e]) for e in near))
        left.remove(winner)
    return ids, weights


METHODS = {
    "default": (r.DefaultMoeRoutingMethod(3), lambda z: picked(softmax(z))),
    "renormalize": (r.RenormalizeMoeRoutingMethod(3), lambda z: normalized(softmax(z), best(z, 3))),
    "naive": (r.RenormalizeNaiveMoeRoutingMethod(3), lambda z: normalized(softmax(z), best(z, 3))),
    "llama4": (r.Llama4RenormalizeMoeRoutingMethod(3), lambda z: picked(sigmoids(z))),
    "sigmoid": (
        r.SigmoidRenormMoeRoutingMethod(3, 8),
        lambda z: normalized(sigmoids(z), best(z, 3)),
    ),
    "sigmoid_raw": (r.SigmoidRenormMoeRoutingMethod(3, 8, False), lambda z: picked(sigmoids(z))),
    "v3": (r.DeepSeekV3MoeRoutingMethod(3, 4, 2, 2.5, lambda: BIAS), deepseek_v3),
    "m2": (
        r.MiniMaxM2MoeRoutingMethod(3, 8, e_score_correction_bias=BIAS),
        lambda z: biased(sigmoids(z)),
    ),
    "m3": (r.MiniMaxM3MoeRoutingMethod(3, 8, lambda: BIAS, 2.0), lambda z: biased(sigmoids(z), 2)),
    "softplus": (
        r.SqrtSoftplusMoeRoutingMethod(3, 8, lambda: BIAS),
        lambda z: biased(root_softplus(z)),
    ),
    "v4": (
        r.DeepSeekV4MoeRoutingMethod(3, 4, 2, 1.5, lambda: BIAS, None, False),
        lambda z: biased(root_softplus(z), 1.5),
    ),
    "v2": (
        r.TopKMoeRoutingMethod(
            3,
            scoring="softmax",
            renormalize=False,
            routed_scaling_factor=16,
            n_group=4,
            topk_group=2,
            group_score="max",
        ),
        deepseek_v2,
    ),
    "mixer": (r.SparseMixerMoeRoutingMethod(3, 0.3), sparse_mixer),
}


@pytest.fixture(params=["torch", *UNITS])
def route(request):
    """The method's own routing, and what a layer on each unit really uses."""

    def through_layer(method, logits):
        moe, seen = build(random_weights(logits.shape[1], 4, 2), method, unit=request.param), []
        moe.register_routing_hook(lambda _, *routing: seen.append(routing))
        moe(torch.zeros(len(logits), 4), logits)
        return seen[0]

    return (
        (lambda method, logits: method.apply(logits)) if request.param == "torch" else through_layer
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", METHODS)
def test_each_method_matches_its_definition(route, name, dtype):
    method, definition = METHODS[name]
    logits = (2 * randn(40, 8)).to(dtype)
    before = logits.clone()
    ids, weights = route(method, logits)
    expected = [definition(row) for row in logits.tolist()]
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert ids.tolist() == [e[0] for e in expected]
    torch.testing.assert_close(weights, torch.tensor([e[1] for e in expected]))
    assert torch.equal(logits, before)


@pytest.mark.parametrize("name", METHODS)
def test_any_logits_give_distinct_ids_and_finite_ones_finite_weights(route, name):
    logits = randn(8, 8)
    logits[1], logits[2], logits[3, 5], logits[4, 2] = NAN, -INF, INF, NAN
    logits[5], logits[6], logits[7, ::2], logits[7, 1::2] = -3e38, 0, 3e38, -3e38
    method = METHODS[name][0]
    ids, weights = route(method, logits)
    assert all(len(set(row)) == 3 and set(row) <= set(range(8)) for row in ids.tolist())
    assert weights[[0, 5, 6, 7]].isfinite().all()
    alone = route(method, logits[:1])
    assert torch.equal(ids[:1], alone[0])
    torch.testing.assert_close(weights[:1], alone[1])


def test_a_nan_in_the_bias_loses(route):
    method = r.MiniMaxM2MoeRoutingMethod(4, e_score_correction_bias=torch.tensor([NAN, *[0] * 7]))
    assert route(method, torch.zeros(2, 8))[0].tolist() == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize("experts", [6, 256])
def test_negative_logits_route_like_positive_ones(route, experts):
    logits = torch.arange(experts)[None] / 8
    ids, weights = route(r.RenormalizeMoeRoutingMethod(2), torch.cat([logits, logits - 100]))
    assert ids.tolist() == [[experts - 1, experts - 2]] * 2
    torch.testing.assert_close(weights, torch.tensor([[sigmoid(1 / 8), sigmoid(-1 / 8)]] * 2))


def test_a_rejected_group_is_never_chosen(route):
    bias = torch.tensor([-2, -2.1, -2.2, -2.3, -3, -3, -3, -3])
    method = r.DeepSeekV3MoeRoutingMethod(2, 2, 1, 1.0, e_score_correction_bias=bias)
    assert route(method, torch.zeros(1, 8))[0].tolist() == [[0, 1]]


@pytest.mark.parametrize("tokens", [1, 257])
@pytest.mark.parametrize("experts", [8, 384])
@pytest.mark.parametrize(
    "method",
    [
        r.DefaultMoeRoutingMethod(2),
        r.DeepSeekV3MoeRoutingMethod(2, 4, 2, 1.0),
        r.SparseMixerMoeRoutingMethod(2, 0.1),
    ],
)
def test_ties_go_to_the_lower_id(route, method, experts, tokens):
    assert route(method, torch.zeros(tokens, experts))[0].tolist() == [[0, 1]] * tokens


def test_hashed_routing_looks_tokens_up():
    table = torch.tensor([[3, 1], [0, 2]])
    method = r.DeepSeekV4MoeRoutingMethod(2, 1, 1, 1.5, None, lambda: table)
    logits = randn(3, 4)
    ids, weights = method.apply(logits, torch.tensor([1, 0, 1]))
    expected = [
        normalized(root_softplus(z), e, 1.5)
        for z, e in zip(logits.tolist(), [[0, 2], [3, 1], [0, 2]], strict=True)
    ]
    assert ids.tolist() == [e[0] for e in expected]
    torch.testing.assert_close(weights, torch.tensor([e[1] for e in expected]))
    moe = build(random_weights(4, 4, 2), method)
    with pytest.raises(ValueError, match="needs input_ids"):
        moe(randn(3, 4), logits)
    with pytest.raises(ValueError, match="out of range"):
        moe(randn(3, 4), logits, input_ids=torch.tensor([0, -1, 1]))


def test_static_and_balanced_routing():
    ids, weights = r.StaticMoeRoutingMethod(torch.tensor([[2, 2], [0, 1]])).apply(randn(2, 4))
    assert (ids.tolist(), weights.tolist()) == ([[2, 2], [0, 1]], [[1, 1], [1, 1]])
    ids, weights = r.LoadBalancedMoeRoutingMethod(2).apply(randn(3, 5))
    assert (ids.tolist(), weights.unique().tolist()) == ([[0, 1], [2, 3], [4, 0]], [1])
    with pytest.raises(ValueError, match="out of range"):
        build(routing=r.StaticMoeRoutingMethod(torch.tensor([[2**32]])))(randn(1, 24), randn(1, 6))


def test_a_changed_setting_takes_effect(route):
    method, logits = r.RenormalizeMoeRoutingMethod(1), torch.zeros(1, 4)
    assert route(method, logits)[1].item() == 1
    method.routed_scaling_factor = 3.0
    assert route(method, logits)[1].item() == 3
    method.e_score_correction_bias = torch.tensor([0.0, 0, 1, 0])
    assert route(method, logits)[0].item() == 2


def test_state_stays_fp32():
    bias = torch.tensor([1.0, 1.001])  # equal in bf16
    method = r.MiniMaxM2MoeRoutingMethod(1, e_score_correction_bias=bias).bfloat16()
    assert method.apply(torch.zeros(1, 2))[0].item() == 1


class Gated(nn.Module):
    """A model that owns the bias, and hands it to the layer."""

    def __init__(self, kind):
        super().__init__()
        self.bias = kind(torch.zeros(2))
        routing = r.MiniMaxM2MoeRoutingMethod(1, e_score_correction_bias=self.bias)
        self.moe = create_moe(routing, 2, 4, 2)

    def winner(self):
        return self.moe.routing_method.apply(torch.zeros(1, 2))[0].item()


OWNERS = [nn.Parameter, nn.Buffer, lambda zeros: nn.Buffer(zeros.bfloat16())]


def filled(kind):
    model = Gated(kind)
    model.moe.load_weights(random_weights(2, 4, 2))
    model.bias.data.copy_(torch.tensor([0.0, 1.0]))
    return model


@pytest.mark.parametrize("kind", OWNERS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_bias_that_the_model_owns_is_followed_saved_and_loaded(kind, device, assign):
    source = filled(kind)
    assert source.winner() == copy.deepcopy(source).winner() == 1
    with torch.device(device):
        target = Gated(kind)
    if not assign:
        target.to_empty(device="cpu")
    target.load_state_dict(load(save(source.state_dict())), assign=assign)
    assert target.winner() == 1


def test_a_bias_from_the_meta_device_must_be_loaded():
    with torch.device("meta"):
        model = Gated(nn.Buffer)
    model.to_empty(device="cpu").moe.load_weights(random_weights(2, 4, 2))
    with pytest.raises(RuntimeError, match="has no values"):
        model.moe(randn(1, 4), randn(1, 2))


def test_loading_does_not_write_to_the_callers_bias():
    with torch.inference_mode():
        shared = torch.zeros(2)
        moe = create_moe(r.MiniMaxM2MoeRoutingMethod(1, e_score_correction_bias=shared), 2, 4, 2)
    moe.load_weights(filled(nn.Buffer).moe.state_dict())
    assert (moe.routing_method.apply(torch.zeros(1, 2))[0].item(), shared.tolist()) == (1, [0, 0])


def test_a_bias_given_as_a_method_follows_a_copy_of_its_owner():
    class Owner(Gated):
        def __init__(self):
            super().__init__(nn.Buffer)
            routing = r.MiniMaxM2MoeRoutingMethod(1, e_score_correction_bias=self.present_bias)
            self.moe = create_moe(routing, 2, 4, 2)

        def present_bias(self):
            return self.bias

    twin = copy.deepcopy(original := Owner())
    twin.bias = torch.tensor([0.0, 1.0])
    assert (original.winner(), twin.winner()) == (0, 1)


def test_a_list_is_no_bias():
    with pytest.raises(TypeError, match="a tensor or a callable, got list"):
        r.MiniMaxM2MoeRoutingMethod(1, e_score_correction_bias=[0.0, 1.0])


def test_an_apply_of_its_own_need_not_take_input_ids():
    class Reversed(r.RenormalizeMoeRoutingMethod):
        def apply(self, router_logits):
            return super().apply(-router_logits)

    x, logits = randn(3, 24), randn(3, 6)
    torch.testing.assert_close(build(routing=Reversed(2))(x, logits), build()(x, -logits))


def test_a_mixins_routing_is_obeyed():
    class Reversing:
        def select(self, logits, input_ids):
            return super().select(-logits, input_ids)

    class Reversed(Reversing, r.RenormalizeMoeRoutingMethod):
        pass

    x, logits = randn(3, 24), randn(3, 6)
    torch.testing.assert_close(build(routing=Reversed(2))(x, logits), build()(x, -logits))


@pytest.mark.parametrize("unit", UNITS)
def test_a_subclass_is_obeyed_and_module_apply_still_works(unit):
    class Reversed(r.RenormalizeMoeRoutingMethod):
        def apply(self, router_logits, input_ids=None):
            return super().apply(-router_logits)

    moe, visited = build(routing=Reversed(2), unit=unit), []
    x, logits = randn(3, 24), randn(3, 6)
    torch.testing.assert_close(moe(x, logits), build(unit=unit)(x, -logits))
    moe.apply(visited.append)
    assert visited == [moe.routing_method, moe.backend, moe]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda: r.DefaultMoeRoutingMethod(7), "exceeds the 6 experts"),
        (lambda: r.DefaultMoeRoutingMethod(0), "top_k must be from 1"),
        (lambda: r.DeepSeekV3MoeRoutingMethod(2, 4, 2, 1.0), "4 equal groups"),
        (lambda: r.DeepSeekV3MoeRoutingMethod(3, 3, 1, 1.0), "1 of 3 groups"),
        (lambda: r.MiniMaxM2MoeRoutingMethod(2, 8), "for 8 experts"),
        (lambda: r.MiniMaxM2MoeRoutingMethod(2, 6, BIAS), "bias is .8., for 6"),
    ],
)
def test_impossible_settings_are_refused_at_construction(method, message):
    with pytest.raises(ValueError, match=message):
        build(routing=method())
