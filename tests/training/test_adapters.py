"""Many adapters in one batch. Each row equals that of its own merged weights."""

import copy

import pytest
import torch

from moe_core import ModelConfig, MoeLoraConfig, SimpleActivation, create_moe
from moe_core.eplb import MoeLoadBalancer
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.support.layers import UNITS, E, H, I, K, assert_close, build, randn, random_weights
from tests.training import oracle
from tests.training.oracle import assert_gradients, merged, random_adapter
from tests.training.test_gradients import both_ways

WEIGHTS, LORA = random_weights(bias=True), MoeLoraConfig(max_adapters=4, max_rank=11)
# By index. They differ in their rank, and in the projections and experts that they have.
ADAPTERS = {
    0: (random_adapter(1, rank=11), 0.5),
    1: (random_adapter(2, names=["w3"]), 2.0),
    3: (random_adapter(3, rank=2, experts=[1]) | random_adapter(4, experts=[2, 4]), -1.0),
}
MERGED = {-1: WEIGHTS} | {index: merged(WEIGHTS, *own) for index, own in ADAPTERS.items()}
X, LOGITS, IDS = randn(12, H), randn(12, E, seed=1), torch.tensor([0, -1, 1, 3] * 3)


def loaded(config=None, **options):
    moe = build(WEIGHTS, config={"lora": LORA} | (config or {}), **options)
    for index, (adapter, scale) in ADAPTERS.items():
        moe.load_adapter(index, adapter, scale=scale)
    return moe


def expected(x=X, logits=LOGITS, ids=IDS, **options):
    own = [MERGED[index] for index in ids.tolist()]
    return oracle.from_logits(own, x.double(), logits.double(), **options)


def check(moe):
    assert_close(moe(X, LOGITS, adapter_ids=IDS), expected())


@both_ways
@pytest.mark.parametrize("unit", UNITS)
def test_each_token_has_its_own_in_chunks_too(unit, wrap):
    moe = loaded({"moe_max_num_tokens": 5}, unit=unit)
    run = wrap(
        lambda x, logits: moe(x.view(3, 4, H), logits, adapter_ids=IDS.view(3, 4)).view(12, H)
    )
    assert_gradients(run, expected, X, LOGITS)
    assert_close(moe(X, LOGITS), oracle.from_logits(WEIGHTS, X.double(), LOGITS.double()))


def test_unfinalized_and_weighted_on_input():
    moe = loaded(apply_router_weight_on_input=True)
    rows, _ = moe.forward_unfinalized(X, LOGITS, adapter_ids=IDS)
    assert_close(rows.sum(dim=1), expected(on_input=True))


def test_without_a_gate():
    weights, activation = random_weights(gated=False), SimpleActivation("Relu2")
    moe = build(weights, activation=activation, config={"lora": LORA})
    moe.load_adapter(0, adapter := random_adapter(1, names=["w1", "w2"]))
    own = merged(weights, adapter)
    right = oracle.from_logits(own, X.double(), LOGITS.double(), activation=activation.apply)
    oracle.assert_same([moe(X, LOGITS, adapter_ids=0 * IDS)], [right])


@pytest.mark.parametrize("unit", UNITS)
def test_with_a_cache_of_experts(unit, tmp_path):
    size = sum(t[0].nbytes for t in build(WEIGHTS, unit=unit).backend.weights.values())
    moe = loaded({"expert_memory": 2 * size, "expert_cache_dir": tmp_path}, unit=unit)
    check(moe)
    assert_close(moe(X[:1], LOGITS[:1], adapter_ids=IDS[:1]), expected()[:1])


def test_they_follow_their_experts_and_their_layer():
    moe = loaded({"moe_load_balancer": {"num_slots": E + 2}})
    with MoeLoadBalancer(moe) as balancer:
        balancer.apply_placement({0: [5, 4, 3, 2, 1, 0, 1, 1]})
    moe.load_weights(WEIGHTS)
    check(moe)
    check(copy.deepcopy(moe))
    assert not any("lora" in key for key in moe.state_dict())
    y = moe.half()(X.half(), LOGITS, adapter_ids=IDS)
    oracle.assert_same([y], [expected()], 2**-8)


def test_stacks_and_a_shared_outer_factor():
    stacks = {"w1.lora_A": randn(1, 3, H) / 5, "w1.lora_B": randn(E, I, 3, seed=1)}
    stacks |= {"w2.lora_A": randn(E, 2, I) / 3, "w2.lora_B": randn(1, H, 2, seed=1)}
    moe = loaded()
    moe.load_adapter(2, stacks)
    each = {f"{e}.{key}": t[e % len(t)] for key, t in stacks.items() for e in range(E)}
    right = oracle.from_logits(merged(WEIGHTS, each), X.double(), LOGITS.double())
    assert_close(moe(X, LOGITS, adapter_ids=0 * IDS + 2), right)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (4, {}, "index must be from 0 to 3"),
        (0, {"0.w4.lora_A": randn(3, H)}, "unexpected tensor 0.w4.lora_A"),
        (0, {f"{E}.w1.lora_A": randn(3, H)}, "unexpected tensor 6.w1"),
        (0, {"0.w1.lora_B": None}, "needs both"),
        (0, {"0.w1.lora_B": randn(3, I)}, r"expected \[r, 24\] and \[10, r\]"),
        (0, random_adapter(0, rank=12), "max_rank=11"),
        (0, {"w1.lora_A": randn(1, 3, H)}, "a second time"),
        (0, {"w1.lora_A": randn(2, 3, H)}, "a stack of 6 matrices, or of 1"),
    ],
)
def test_a_bad_adapter_changes_nothing(index, changes, message):
    moe, given = loaded(), random_adapter(9) | changes
    with pytest.raises(ValueError, match=message):
        moe.load_adapter(index, {key: t for key, t in given.items() if t is not None})
    check(moe)


def test_ids_must_name_loaded_adapters():
    moe = loaded()
    moe.load_adapter(1, {})
    for index in (1, 2, 4, -2):
        with pytest.raises(ValueError, match=f"adapter {index} is not loaded"):
            moe(X, LOGITS, adapter_ids=0 * IDS + index)
    for ids in (IDS[:5], IDS.float()):
        with pytest.raises(ValueError, match="an integer for each token"):
            moe(X, LOGITS, adapter_ids=ids)
    with pytest.raises(ValueError, match="MoeLoraConfig"):
        build().load_adapter(0, random_adapter(0))


def test_the_limits_in_yaml(tmp_path):
    (tmp_path / "moe.yaml").write_text("lora: {max_adapters: 4, max_rank: 11}")
    assert ModelConfig.from_yaml(tmp_path / "moe.yaml").lora == LORA


def test_an_adapter_that_came_before_the_weights_survives_a_cast():
    config, routing = ModelConfig(lora=LORA), RenormalizeMoeRoutingMethod(K)
    moe = create_moe(routing, E, H, I, torch.float32, bias=True, model_config=config)
    moe.load_adapter(0, *ADAPTERS[0])
    moe.half().load_weights(WEIGHTS)
    y = moe(X.half(), LOGITS, adapter_ids=torch.zeros_like(IDS))
    oracle.assert_same([y], [oracle.from_logits(MERGED[0], X.double(), LOGITS.double())], 2**-8)
