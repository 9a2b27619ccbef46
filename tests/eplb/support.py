"""Small balanced models, on whatever ranks the calling process is among."""

import torch
import torch.distributed as dist

from moe_core import Mapping
from moe_core.eplb import MoeLoadBalancerConfig
from tests.support.layers import H, assert_close, build, loop, randn, random_weights

EXPERTS = 6


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def mapping(*, dp=True, tp=1, group=None):
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    own = dist.get_rank(group) if size > 1 else 0
    return Mapping(size, own, tp_size=size, moe_tp_size=tp, enable_attention_dp=dp, group=group)


def weights_of(layer_idx, seed=0):
    return random_weights(EXPERTS, bias=True, seed=layer_idx + 100 * seed)


def model(layers=1, slots=8, updates=0, *, assignments=None, split=False, method=None, **layout):
    balancer = slots and MoeLoadBalancerConfig(slots, assignments, updates, split_tokens=split)
    config = {"mapping": mapping(**layout), "moe_load_balancer": balancer}
    options = {"config": config, "reduce_results": True, "communication_method": method}
    return torch.nn.ModuleList(build(weights_of(i), layer_idx=i, **options) for i in range(layers))


def routed(experts, tokens=32):
    """Each token goes to the next two of `experts`."""
    ids = torch.tensor(experts)[torch.arange(2 * tokens) % len(experts)].view(tokens, 2)
    return randn(tokens, H, seed=tokens), ids, randn(tokens, 2).abs()


def check(layers, experts=range(EXPERTS), tokens=9, *, seed=0):
    """One forward pass of each layer, held to the per-token loop."""
    inputs = routed(list(experts), tokens)
    for layer in layers:
        expected = loop(weights_of(layer.layer_idx, seed), *inputs)
        assert_close(layer.forward_routed(*inputs), expected)


def placements(layers):
    return [layer.placement for layer in layers]
