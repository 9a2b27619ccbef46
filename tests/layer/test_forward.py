import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_contracts import MoEInputRequirement
from moe_core import SimpleActivation, SiTuActivation, SwigluActivation, SwigluBiasActivation
from moe_core.routing import (
    DeepSeekV3MoeRoutingMethod,
    RenormalizeMoeRoutingMethod,
    TopKMoeRoutingMethod,
)
from tests.support.layers import (
    UNITS,
    E,
    H,
    K,
    Plain,
    assert_close,
    build,
    constant_weights,
    loop,
    randn,
    random_weights,
    routed_loop,
    unit_class,
)

WEIGHTS = random_weights(bias=True)
X, LOGITS = randn(9, H, seed=1), randn(9, E, seed=2)
each_unit = pytest.mark.parametrize("unit", UNITS)


@each_unit
@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("chunk", [None, 1, 4])
def test_three_ways_in_give_the_loop(unit, on_input, chunk):
    moe = build(
        WEIGHTS,
        unit=unit,
        config={"moe_max_num_tokens": chunk},
        apply_router_weight_on_input=on_input,
    )
    expected = routed_loop(WEIGHTS, X, LOGITS, on_input=on_input)
    assert_close(moe(X, LOGITS), expected)
    assert_close(moe.forward_routed(X, *moe.routing_method.apply(LOGITS)), expected)
    rows, weights = moe.forward_unfinalized(X, LOGITS)
    assert (rows.shape, weights.shape) == ((9, K, H), (9, K))
    assert_close((rows * weights[..., None]).sum(dim=1), expected)


@each_unit
def test_unfinalized_rows_are_each_experts_own(unit):
    rows, weights = build(constant_weights([1, 2, 3]), unit=unit).forward_unfinalized(
        X[:1], torch.tensor([[0, -9, math.log(3)]])
    )
    assert rows[0, :, 0].tolist() == [3, 1]
    assert weights[0].tolist() == pytest.approx([0.75, 0.25])


@each_unit
@pytest.mark.parametrize("columns", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_caller_may_give_any_number_of_ids_with_repeats_and_gaps(unit, columns, dtype):
    ids = torch.randint(
        -1, 3, (9, columns), generator=torch.Generator().manual_seed(0), dtype=dtype
    )
    scores = torch.where(ids < 0, math.nan, randn(9, columns))
    y = build(WEIGHTS, unit=unit, config={"moe_max_num_tokens": 7}).forward_routed(X, ids, scores)
    assert_close(y, loop(WEIGHTS, X, ids, scores))


def test_a_unit_gets_what_it_asked_for():
    calls = []

    def run_moe(self, ctx):
        calls.append(tuple(ctx.slot_ids.shape))
        return Plain.run_moe(self, ctx)

    requirement = MoEInputRequirement(fixed_top_k=True, max_num_tokens=4)
    unit_class("Demanding", input_requirement=requirement, run_moe=run_moe)
    weights, ids = random_weights(), torch.zeros(9, 1, dtype=torch.long)
    y = build(weights, unit="demanding").forward_routed(X, ids, LOGITS[:, :1])
    assert calls == [(4, K), (4, K), (1, K)]
    assert_close(y, loop(weights, X, ids, LOGITS[:, :1]))


@each_unit
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (3, 3), (1, 9, 1)])
def test_any_leading_shape(unit, leading):
    tokens, moe = math.prod(leading), build(WEIGHTS, unit=unit)
    x, logits = X[:tokens].view(*leading, H), LOGITS[:tokens]
    expected = routed_loop(WEIGHTS, X[:tokens], logits).view(*leading, H)
    assert_close(moe(x, logits), expected)
    assert_close(moe(x, logits.view(*leading, E)), expected)
    assert moe.forward_unfinalized(x, logits)[0].shape == (*leading, K, H)
    assert moe(x, logits).dtype == torch.float32


@each_unit
@pytest.mark.parametrize(("hidden", "width"), [(33, 17), (1025, 512), (128, 704)])
def test_awkward_widths_and_offset_storage(unit, hidden, width):
    weights = {
        key: torch.cat([torch.zeros(1), t.flatten()])[1:].view(t.shape)
        for key, t in random_weights(2, hidden, width).items()
    }
    x, logits = randn(hidden, 3).T, randn(2, 3).T
    assert_close(build(weights, unit=unit)(x, logits), routed_loop(weights, x, logits))


@each_unit
def test_the_routed_scale_is_applied_once(unit):
    moe = build(constant_weights([1] * E), DeepSeekV3MoeRoutingMethod(K, 1, 1, 2.5), unit=unit)
    assert_close(moe(X, LOGITS) + 10, torch.full((9, H), 12.5))


def silu(v):
    return v / (1 + math.exp(-v))


def gelu(v):
    return v * (1 + math.erf(v / math.sqrt(2))) / 2


@each_unit
@pytest.mark.parametrize(
    ("activation", "gate", "up", "expected"),
    [
        (SwigluActivation(), 1, 2, 1.4621171),
        (SwigluActivation(10), 20, 20, 99.99546),
        (SwigluActivation(2), -3, -5, silu(-3) * -2),
        (SwigluActivation(2, clamp_after_silu=True), 3, 5, 4),
        (SwigluBiasActivation(1.702, 1, 7), 8, -9, silu(7 * 1.702) / 1.702 * -6),
        (SwigluBiasActivation(0.5, 1, 2), -3, 1, silu(-1.5) / 0.5 * 2),
        (SiTuActivation(2, 3), 1, 4, 2 * math.tanh(0.5) * silu(1) * 3 * math.tanh(4 / 3)),
        (SimpleActivation("geglu"), -1, 2, gelu(-1) * 2),
        (SimpleActivation("geglu_tanh"), -1, 2, -1 - math.tanh(-1.044715 * math.sqrt(2 / math.pi))),
        (SimpleActivation("Relu2"), 3, None, 9),
        (SimpleActivation("Relu2"), -3, None, 0),
        (SimpleActivation("relu"), 3, None, 3),
        (SimpleActivation("silu"), -1, None, silu(-1)),
        (SimpleActivation("gelu"), -1, None, gelu(-1)),
        (SimpleActivation("identity"), -3, None, -3),
    ],
)
def test_activations_by_hand(unit, activation, gate, up, expected):
    values = {"w1": gate, "w3": up, "w2": 1}
    weights = {f"0.{n}.weight": torch.tensor([[float(v)]]) for n, v in values.items() if v}
    moe = build(weights, RenormalizeMoeRoutingMethod(1), unit=unit, activation=activation)
    assert moe(torch.ones(1, 1), torch.zeros(1, 1)).item() == pytest.approx(expected, rel=1e-5)


@each_unit
def test_output_dtype_keeps_the_fp32_sum(unit):
    moe = build(constant_weights([256, 1]), unit=unit, dtype=torch.bfloat16)
    arguments = (X[:1].bfloat16(), torch.tensor([[0, 1]]), torch.ones(1, 2))
    assert moe.forward_routed(*arguments, output_dtype=torch.float32)[0, 0].item() == 257
    assert moe.forward_routed(*arguments).dtype == torch.bfloat16


@each_unit
def test_autocast_changes_nothing(unit):
    moe = build(WEIGHTS, unit=unit)
    with torch.autocast("cpu", torch.bfloat16):
        y, lowered = moe(X, LOGITS), moe(X.bfloat16(), LOGITS)
    assert torch.equal(lowered, moe(X.bfloat16().float(), LOGITS).bfloat16())
    assert torch.equal(y, moe(X, LOGITS))


@each_unit
def test_two_threads(unit):
    moe = build(WEIGHTS, unit=unit)
    expected = [moe(X[:n], LOGITS[:n]) for n in range(10)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda n: moe(X[: n % 10], LOGITS[: n % 10]), range(100)))
    assert all(torch.equal(y, expected[n % 10]) for n, y in enumerate(results))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X[:, :5], LOGITS), "hidden size is 24"),
        (lambda m: m(X.half(), LOGITS), "float16, but the layer is torch.float32"),
        (lambda m: m(X.to("meta"), LOGITS), "x is on meta"),
        (lambda m: m(X, LOGITS[:3]), "does not go with x"),
        (lambda m: m(X, LOGITS[:, :5]), "5 columns, for 6 experts"),
        (lambda m: m(X, LOGITS.long()), "floating point"),
        (lambda m: m(X, LOGITS, output_dtype=torch.int8), "output_dtype"),
        (lambda m: m(X, LOGITS, all_rank_num_tokens=[8]), "x has 9 tokens"),
        (lambda m: m.forward_routed(X, torch.full((9, 1), 6), X[:, :1]), "id 6 is out of range"),
        (lambda m: m.forward_routed(X, torch.full((9, 1), -2), X[:, :1]), "id -2 is out of range"),
        (lambda m: m.forward_routed(X, torch.full((9, 1), 2**32), X[:, :1]), "out of range"),
        (lambda m: m.forward_routed(X, X[:, :2], X[:, :2]), "must be integers"),
        (lambda m: m.forward_routed(X, X[:, :2].long(), X[:, :3]), "expert_weights"),
    ],
)
def test_bad_calls_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(build())


def test_hooks_see_and_replace_routing_until_removed():
    moe, phases = build(constant_weights([1, 2, 3, 4, 5, 6])), []
    before = moe(X, LOGITS)
    moe.register_phase_hook(lambda *phase: phases.append(phase))
    with moe.register_routing_hook(lambda _, ids, weights: (torch.full_like(ids, 4), weights)):
        assert_close(moe(X, LOGITS), torch.full((9, H), 5))
    assert phases == [("route", 0), ("dispatch", 0), ("compute", 0), ("combine", 0)]
    assert torch.equal(moe(X, LOGITS), before)


def test_a_bias_that_is_held_after_the_first_call_counts():
    method = TopKMoeRoutingMethod(K, scoring="softmax", renormalize=False)
    moe, x, logits = build(routing=method), randn(5, H), randn(5, E, seed=1)
    moe(x, logits)
    moe.routing_method.hold("e_score_correction_bias", 2 * torch.arange(E, dtype=torch.float32))
    ids = torch.tensor([[E - 1, E - 2]] * 5)
    assert_close(moe(x, logits), loop(random_weights(), x, ids, logits.softmax(1).gather(1, ids)))
