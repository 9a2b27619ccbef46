"""Gradients and adapters on several ranks equal those of one."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_core import ModelConfig, MoERankError, MoEResolutionError
from moe_core.comm.all_to_all import AllToAll
from moe_core.comm.base import STRATEGY_REGISTRY
from moe_core.eplb import MoeLoadBalancer
from moe_core.testing.guards import unwritten_memory_is_nan
from tests.support.layers import E, H, assert_close, build, randn
from tests.support.ranks import STRATEGIES, mapping
from tests.training import oracle, test_adapters
from tests.training.test_gradients import EXPECTED, LOGITS, WEIGHTS, X, compiled
from tests.training.test_trainable import create

# (ranks, moe_ep_size, attention DP, strategy)
LAYOUTS = [
    *((2, 2, True, strategy) for strategy in STRATEGIES),
    (2, 1, True, None),
    (2, 2, False, None),
    (2, 2, False, "ALLTOALL"),
    (4, 2, True, "ALLGATHER"),
    *(
        pytest.param(*one, None, marks=pytest.mark.slow)
        for one in ((3, 3, True), (4, 2, False), (4, 4, True))
    ),
]
layouts = pytest.mark.parametrize(("size", "ep", "dp", "strategy"), LAYOUTS)


def own_rows(dp, total=9):
    """With tokens of their own, the last rank has none."""
    parts = [*torch.arange(total).tensor_split(dist.get_world_size() - 1), torch.arange(0)]
    return parts[dist.get_rank()] if dp else torch.arange(total)


def train_two_steps(ep, dp, strategy, trainable):
    """A layer before it, a router and perhaps the experts. No token chooses expert 1."""
    config = {"mapping": mapping(ep, dp), "moe_max_num_tokens": 6}
    options = {"reduce_results": True, "communication_method": strategy}
    if trainable:
        moe = create(bias=True, model_config=ModelConfig(**config), **options)
        moe.load_weights(WEIGHTS)
    else:
        moe = build(WEIGHTS, config=config, **options)
    shared = [nn.Parameter(randn(H, H, seed=2) / 5), nn.Parameter(randn(E, H, seed=3) / 5)]
    theirs = [nn.Parameter(t.detach().double()) for t in shared]
    weights = {key: nn.Parameter(t.double(), trainable) for key, t in WEIGHTS.items()}
    optimizer = torch.optim.SGD([*shared, *moe.parameters(), *theirs, *weights.values()], 0.01)

    def loss(layer, x, first, router):
        logits = (x @ first) @ router.T - 100 * (torch.arange(E) == 1)
        return layer(x @ first, logits).square().sum()

    for _ in range(2):
        optimizer.zero_grad()
        with unwritten_memory_is_nan():
            loss(
                functools.partial(checkpoint, moe, use_reentrant=False), X[own_rows(dp)], *shared
            ).backward()
        for parameter in shared if dp else ():
            dist.all_reduce(parameter.grad)
        loss(functools.partial(oracle.from_logits, weights), X.double(), *theirs).backward()
        oracle.assert_same([t.grad for t in shared], [t.grad for t in theirs])
        optimizer.step()
    if not trainable:
        return
    # The trained experts, through the layer: each is used on its own.
    ids = torch.arange(E)[:, None]
    with torch.no_grad():
        y = moe.forward_routed(X[:E], ids, torch.ones(E, 1))
        oracle.assert_same([y], [oracle.routed(weights, X[:E].double(), ids, torch.ones(E, 1))])


@layouts
@pytest.mark.parametrize("trainable", [False, True])
def test_two_optimizer_steps(ranks, size, ep, dp, strategy, trainable):
    ranks(size).run(train_two_steps, ep, dp, strategy, trainable)


def run_adapters(ep, dp, strategy):
    config = {"mapping": mapping(ep, dp), "moe_max_num_tokens": 6}
    config["moe_load_balancer"] = {"num_slots": 12}
    moe = test_adapters.loaded(config, reduce_results=True, communication_method=strategy)
    rows = own_rows(dp, 12)
    x, logits, ids = (t[rows] for t in (test_adapters.X, test_adapters.LOGITS, test_adapters.IDS))
    run = functools.partial(moe, adapter_ids=ids if len(ids) else None)
    with MoeLoadBalancer(moe) as balancer:
        for placement in ([5, 4, 3, 2, 1, 0] * 2, [1, 1, 2, 2, 4, 4, 0, 0, 3, 3, 5, 5]):
            balancer.apply_placement({0: placement})
            oracle.assert_gradients(
                run, functools.partial(test_adapters.expected, ids=ids), x, logits
            )


@layouts
def test_adapters_travel_with_their_rows_and_their_experts(ranks, size, ep, dp, strategy):
    ranks(size).run(run_adapters, ep, dp, strategy)


def run_padded_and_compiled():
    config = {"mapping": mapping(), "use_low_precision_moe_combine": True}
    moe, real = build(WEIGHTS, config=config), [4, 9][dist.get_rank()]
    x = X.clone()
    x[real:] = torch.nan
    run = functools.partial(moe, all_rank_num_tokens=[4, 9], use_dp_padding=True)
    right = oracle.results(
        lambda x, z: EXPECTED(x[:real], z[:real]), X, LOGITS, dtype=torch.float64
    )
    for layer in (run, compiled(lambda x, z: run(x, z))):
        oracle.assert_same(oracle.results(layer, x, LOGITS)[1:], right[1:])


def test_padding_compiling_and_an_fp8_combine_leave_gradients_exact(ranks):
    ranks(2).run(run_padded_and_compiled)


def start_from_a_seed(ep):
    torch.manual_seed(0)
    moe = create(model_config=ModelConfig(mapping=mapping(ep, dp=False)), reduce_results=True)
    torch.manual_seed(0)
    assert_close(moe(X, LOGITS), create()(X, LOGITS))
    states = [None, None]
    dist.all_gather_object(states, moe.state_dict())
    for trainable in (False, True):
        other = create(trainable, model_config=moe.model_config, reduce_results=True)
        other.load_state_dict(states[dist.get_rank()])
        assert_close(other(X, LOGITS), moe(X, LOGITS))
        with pytest.raises((ValueError, RuntimeError), match=r"the shard|missing tensor"):
            other.load_state_dict(states[0])


@pytest.mark.parametrize("ep", [1, 2])
def test_one_seed_gives_the_same_experts_on_any_layout_and_each_rank_saves_its_own(ranks, ep):
    ranks(2).run(start_from_a_seed, ep)


def make_mistakes():
    x, shared = X.clone().requires_grad_(), {"mapping": mapping(dp=False)}
    with pytest.raises(MoERankError, match="reduce_results=True"):
        build(config=shared, reduce_results=False)(x, LOGITS).sum().backward()
    y = (moe := build(config={"mapping": mapping()}))(x, LOGITS)
    with pytest.raises(MoERankError, match="the pass"):
        y.sum().backward() if dist.get_rank() else moe(X, LOGITS)

    class Released(AllToAll):
        supports_adapter_ids = False

    try:
        with pytest.raises(MoEResolutionError, match="does not carry adapter_ids"):
            test_adapters.loaded({"mapping": mapping()}, communication_method="RELEASED")
    finally:
        STRATEGY_REGISTRY.remove(Released)
    averaged = nn.parallel.DistributedDataParallel(
        create(model_config=ModelConfig(mapping=mapping()))
    )
    with pytest.raises(RuntimeError, match="has overwritten this rank's experts"):
        averaged(X, LOGITS)


def test_mistakes_raise_on_every_rank(ranks):
    ranks(2).run(make_mistakes)
