"""`create_moe(trainable=True)` on one rank."""

import copy

import pytest
import torch

from moe_core import ModelConfig, QuantConfig, SimpleActivation, create_moe
from moe_core.layer.block import MoEBlock, Router
from moe_core.routing import RenormalizeMoeRoutingMethod
from tests.support.layers import E, H, I, K, assert_close, randn, random_weights, routed_loop
from tests.training import oracle
from tests.training.test_gradients import LOGITS, X, both_ways


def create(trainable=True, experts=E, **options):
    return create_moe(RenormalizeMoeRoutingMethod(K), experts, H, I, trainable=trainable, **options)


def by_expert(both, down, biases, down_bias):
    stacks = {"w1.weight": both[..., :I].mT, "w3.weight": both[..., I:].mT, "w2.weight": down.mT}
    stacks |= {"w1.bias": biases[:, :I], "w3.bias": biases[:, I:], "w2.bias": down_bias}
    return {f"{e}.{key}": tensor for key, stack in stacks.items() for e, tensor in enumerate(stack)}


@both_ways
def test_every_parameter_gets_its_gradient(wrap):
    moe = create(bias=True)
    names, parameters = zip(*moe.named_parameters(), strict=True)
    oracle.assert_gradients(
        wrap(
            lambda x, z, *own: torch.func.functional_call(
                moe, dict(zip(names, own, strict=True)), (x, z)
            )
        ),
        lambda x, z, *own: oracle.from_logits(by_expert(*own), x, z),
        *(X, LOGITS, *parameters),
    )


def test_it_starts_as_linear_layers_do():
    moe = create()
    for parameter, inputs in ((moe.gate_up_proj, H), (moe.down_proj, I)):
        assert parameter.abs().max() <= inputs**-0.5
        assert parameter.std().item() == pytest.approx((3 * inputs) ** -0.5, rel=0.1)
        assert not torch.equal(parameter[0], parameter[1])


@pytest.mark.parametrize("options", [{"bias": True}, {"activation": SimpleActivation("Relu2")}])
def test_its_state_dict_loads_into_a_packed_layer_and_back(options):
    moe, packed, other = create(**options), create(False, **options), create(**options)
    packed.load_state_dict(moe.state_dict())
    other.load_state_dict(packed.state_dict())
    (assigned := create(device="meta", **options)).load_state_dict(moe.state_dict(), assign=True)
    for layer in (packed, other, assigned, copy.deepcopy(moe)):
        assert_close(layer(X, LOGITS), moe(X, LOGITS))


def test_casts_and_meta():
    moe, weights = create(device="meta"), random_weights()
    moe.to_empty(device="cpu").load_weights(weights)
    parameter = moe.down_proj
    y = moe.half()(X.half(), LOGITS)
    assert moe.down_proj is parameter and moe.dtype == parameter.dtype == torch.float16
    oracle.assert_same([y], [routed_loop(weights, X, LOGITS)], 2**-8)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_config": QuantConfig("W8A16")},
        {"moe_load_balancer": {"num_slots": E}},
        {"expert_memory": 1},
    ],
)
def test_what_needs_packed_experts_is_refused(config):
    with pytest.raises(ValueError, match="trainable=True"):
        create(model_config=ModelConfig(**config))


def test_on_meta_it_loads_only_by_assignment():
    (packed := create(False)).load_weights(random_weights())
    with pytest.raises(RuntimeError, match="to_empty"):
        create(device="meta").load_weights(random_weights())
    (moe := create(device="meta")).load_state_dict(packed.state_dict(), assign=True)
    assert_close(moe(X, LOGITS), routed_loop(random_weights(), X, LOGITS))


def test_a_routing_method_that_refuses_its_state_leaves_it_usable():
    (moe := create()).load_weights(random_weights())
    with torch.inference_mode():
        moe.routing_method.register_buffer("frozen", torch.zeros(1))
    with pytest.raises(RuntimeError, match="frozen"):
        moe.load_weights(random_weights(seed=1) | {"routing_method.frozen": torch.ones(1)})
    assert_close(moe(X, LOGITS), routed_loop(random_weights(), X, LOGITS))


def test_it_runs_in_a_block():
    (moe := create()).load_weights(random_weights())
    block = MoEBlock(Router(router := randn(E, H, seed=5)), moe)
    with torch.no_grad():
        assert_close(block(X), routed_loop(random_weights(), X, X @ router.T))
