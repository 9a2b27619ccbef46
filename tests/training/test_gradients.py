"""Gradients of one rank's layer, against float64 autograd."""

import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_backends.vanilla import VanillaMoE
from moe_contracts import MoEBorrowedWeights
from moe_core import SimpleActivation, SiTuActivation, SwigluActivation, SwigluBiasActivation
from moe_core.eplb import MoeLoadBalancer
from moe_core.layer import BorrowedConfig, run_borrowed, store_of
from moe_core.routing import BaseMoeRoutingMethod
from moe_core.testing.guards import unwritten_memory_is_nan
from tests.support.layers import UNITS, E, H, I, K, build, randn, random_weights, unit_class
from tests.training import oracle
from tests.training.oracle import assert_gradients, assert_same, results

WEIGHTS = random_weights(bias=True)
X, LOGITS = randn(9, H), randn(9, E, seed=1)
EXPECTED = functools.partial(oracle.from_logits, WEIGHTS)


def compiled(run):
    torch.compiler.reset()
    return torch.compile(run, fullgraph=True, backend="aot_eager")


both_ways = pytest.mark.parametrize("wrap", [lambda run: run, compiled], ids=["eager", "compiled"])


@both_ways
@pytest.mark.parametrize("unit", [*UNITS, "Released"])
def test_x_and_the_logits(unit, wrap):
    unit_class("Released")
    weights = random_weights(bias=unit != "Released")
    moe = build(weights, unit=unit, config={"moe_max_num_tokens": 4})
    with unwritten_memory_is_nan():
        results(moe, X, LOGITS)
    assert_gradients(wrap(moe), functools.partial(oracle.from_logits, weights), X, LOGITS)


@pytest.mark.parametrize(
    "activation",
    [
        SwigluActivation(0.5),
        SwigluActivation(0.5, clamp_after_silu=True),
        SwigluBiasActivation(1.7, 1.0, 0.8),
        SiTuActivation(1.5, 0.7),
        *map(SimpleActivation, ("Geglu", "GegluTanh", "Relu2", "Relu", "Silu", "Gelu", "Identity")),
    ],
    ids=repr,
)
@pytest.mark.parametrize("unit", ["CpuFusedMoE", "Released"])
def test_each_activation(activation, unit):
    unit_class("Released", capabilities=replace(VanillaMoE.capabilities, supports_backward=False))
    weights = random_weights(gated=activation.is_gated)
    expected = functools.partial(oracle.from_logits, weights, activation=activation.apply)
    assert_gradients(build(weights, unit=unit, activation=activation), expected, X, LOGITS)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-6), (torch.float16, 2**-9)])
def test_sixteen_bits_and_autocast(dtype, tolerance):
    weights = {key: tensor.to(dtype) for key, tensor in WEIGHTS.items()}
    moe, expected = build(weights, dtype=dtype), functools.partial(oracle.from_logits, weights)
    assert_gradients(moe, expected, X.to(dtype), LOGITS, tolerance=tolerance)
    with torch.autocast("cpu", dtype):
        assert_gradients(moe, expected, X.to(dtype).float(), LOGITS, tolerance=tolerance)


@both_ways
@pytest.mark.parametrize("on_input", [False, True])
def test_repeats_gaps_and_more_ids_than_top_k(on_input, wrap):
    moe = build(WEIGHTS, apply_router_weight_on_input=on_input)
    ids = torch.tensor([[0, 0, 3, -1, 5], [-1] * 5, [2, -1, 2, 1, 0]])
    x, scores = X[:3].clone(), randn(3, 5).masked_fill(ids < 0, torch.nan)
    x[1] = torch.nan
    assert_gradients(
        wrap(lambda x, w: moe.forward_routed(x, ids, w)),
        lambda x, w: oracle.routed(WEIGHTS, x, ids, w, on_input=on_input),
        x,
        scores,
    )


@both_ways
@pytest.mark.parametrize("on_input", [False, True])
def test_unfinalized_rows_and_their_weights(on_input, wrap):
    moe = build(WEIGHTS, apply_router_weight_on_input=on_input)

    def join(rows, weights):
        return torch.cat((rows, weights[..., None]), dim=-1).view(9, K, -1)

    def expected(x, logits):
        ids, scores = (best := logits.topk(K)).indices, best.values.softmax(dim=1)
        return join(*oracle.expert_rows(WEIGHTS, x, ids, scores, on_input=on_input))

    run = wrap(lambda x, z: join(*moe.forward_unfinalized(x.view(3, 3, H), z)))
    assert_gradients(run, expected, X, LOGITS)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_call_in_which_no_expert_runs_has_gradients_of_zero(unit, tokens):
    moe, ids = build(WEIGHTS, unit=unit), torch.full((tokens, K), -1)
    found = results(lambda x, w: moe.forward_routed(x, ids, w), X[:tokens], ids * torch.nan)
    assert [t.shape[1] for t in found] == [H, H, K] and not any(t.any() for t in found)


def test_no_tokens():
    assert [len(t) for t in results(build(), X[:0], LOGITS[:0])] == [0, 0, 0]


def test_only_x_and_the_routing_are_kept():
    kept, ids = [], LOGITS.topk(K).indices
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape), lambda t: t):
        build().forward_routed(X.clone().requires_grad_(), ids, randn(9, K))
    assert sorted(kept) == [(9, K), (9, K), (9, H)]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    x, logits = X.clone().requires_grad_(), LOGITS.clone().requires_grad_()
    y = checkpoint(build(WEIGHTS), x, logits, use_reentrant=use_reentrant)
    y.backward(dy := randn(9, H))
    assert_same([y, x.grad, logits.grad], results(EXPECTED, X, LOGITS, dtype=torch.float64, dy=dy))


def test_with_a_cache_of_experts(tmp_path):
    size = sum(t[0].nbytes for t in build(WEIGHTS).backend.weights.values())
    for unit in UNITS:
        config = {"expert_memory": 3 * size, "expert_cache_dir": tmp_path}
        moe = build(WEIGHTS, unit=unit, config=config)
        for count in (1, 9, 1):
            assert_gradients(moe, EXPECTED, X[:count], LOGITS[:count])


def test_experts_may_move_before_the_backward_pass_which_counts_nothing():
    moe = build(WEIGHTS, config={"moe_load_balancer": {"num_slots": E + 2}})

    def run(x, logits):
        y = moe(x, logits)
        balancer.apply_placement({0: [5, 4, 3, 2, 1, 0, 1, 1]})
        store_of(moe).slots.take_counts()
        return y

    with MoeLoadBalancer(moe) as balancer:
        assert_gradients(run, EXPECTED, X, LOGITS)
        assert not store_of(moe).slots.take_counts().any()


class Tempered(BaseMoeRoutingMethod):
    def __init__(self, noise=0.0):
        super().__init__(K)
        self.temperature, self.noise = nn.Parameter(torch.tensor(0.7)), noise

    def select(self, logits, input_ids):
        best = (logits + self.noise * torch.rand_like(logits)).topk(K)
        return best.indices.int(), (best.values * self.temperature).softmax(dim=1)


@both_ways
def test_a_routing_methods_own_parameter(wrap):
    moe, dy = build(WEIGHTS, Tempered()), randn(9, H)
    wrap(moe)(X, LOGITS).backward(dy)
    run = lambda t: EXPECTED(X.double(), LOGITS * t)  # noqa: E731
    expected = results(run, torch.tensor([0.7]), dtype=torch.float64, dy=dy)[1]
    assert_same([moe.routing_method.temperature.grad.view(1)], [expected])


def test_a_hook_may_change_the_ids():
    moe = build(WEIGHTS)
    moe.register_routing_hook(
        lambda _, ids, weights: (E - 1 - ids, weights.numpy().size and weights)
    )
    assert_gradients(moe, lambda x, logits: EXPECTED(x, logits.flip(1)), X, LOGITS)


@both_ways
def test_what_has_no_gradient_raises(wrap):
    moe, x, logits = build(WEIGHTS), X.clone().requires_grad_(), LOGITS.clone().requires_grad_()
    for hook in (lambda _, ids, w: (ids, 2 * w), lambda _, ids, w: (ids, w.mul_(2))):
        with moe.register_routing_hook(hook):
            y = wrap(moe)(x, logits)
        with pytest.raises(RuntimeError, match="hook replaced"):
            y.sum().backward()
    y = wrap(moe)(x, logits)
    moe.load_weights(random_weights(bias=True, seed=1))
    with pytest.raises(RuntimeError, match="was loaded"):
        y.sum().backward()


def test_a_second_derivative_raises_even_beside_a_residual():
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad((x**2 + build()(x, LOGITS)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no derivative of its own"):
        first.sum().backward()


def test_random_routing_is_right_eagerly_and_refused_when_compiled():
    moe, seen = build(WEIGHTS, Tempered(noise=5.0)), []
    with moe.register_routing_hook(lambda _, *routing: seen.extend(routing)):
        found = results(lambda x: moe(x, LOGITS), X)
    assert_same(found, results(lambda x: oracle.routed(WEIGHTS, x, *seen), X, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="it is random"):
        compiled(moe)(X, LOGITS).sum().backward()


@both_ways
@pytest.mark.parametrize("backend", UNITS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_borrowed_weights_get_their_own(is_transposed, backend, wrap):
    ids = LOGITS.topk(K).indices.clamp(max=E - 2)  # so that one expert is not used

    def named(both, w2, biases, b2):
        w1, w3 = (both.mT[:, 0::2], both.mT[:, 1::2]) if is_transposed else both.chunk(2, dim=1)
        return {"w1": w1, "w3": w3, "w2": w2, "b1": biases[:, :I], "b3": biases[:, I:], "b2": b2}

    def run(x, scores, *tensors):
        weights = MoEBorrowedWeights(**named(*tensors))
        return run_borrowed(weights, x, ids, scores, activation, config)

    def expected(x, scores, *tensors):
        kinds = {"w": "weight", "b": "bias"}
        stacks = named(*tensors).items()
        weights = {f"{e}.w{n[1]}.{kinds[n[0]]}": t[e] for n, t in stacks for e in range(E)}
        return oracle.routed(weights, x, ids, scores)

    activation, config = SwigluActivation(), BorrowedConfig(backend)
    both = randn(E, H, 2 * I) if is_transposed else randn(E, 2 * I, H)
    tensors = both / 5, randn(E, H, I) / 3, randn(E, 2 * I), randn(E, H)
    assert_gradients(wrap(run), expected, X, randn(9, K), *tensors)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_result_does_not_round_an_fp32_layers_gradients(unit, dtype):
    moe = build(WEIGHTS, unit=unit)
    dy = randn(9, H, seed=7).bfloat16().half()
    found = results(functools.partial(moe, output_dtype=dtype), X, LOGITS, dy=dy)
    assert_same(found[1:], results(EXPECTED, X, LOGITS, dtype=torch.float64, dy=dy)[1:])
