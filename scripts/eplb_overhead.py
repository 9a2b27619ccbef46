"""What load balancing adds to a forward pass and to an iteration, on two CPU ranks.

    python scripts/eplb_overhead.py

It is too little to see beside the noise of a whole layer, so it is timed alone. The layers have
Granite's 32 experts and 8 per token; the size of an expert plays no part.
"""

import statistics
import timeit
from functools import partial

import torch
import torch.distributed as dist

from moe_core import Mapping, ModelConfig, create_moe
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.layer import store_of
from moe_core.routing import RenormalizeMoeRoutingMethod
from moe_core.testing.ranks import RankPool

LAYERS, EXPERTS, TOP_K = 24, 32, 8
CONFIGS = {
    "counting": None,
    "counting and replicas": MoeLoadBalancerConfig(36, layer_updates_per_iter=1),
    "counting and split_tokens": MoeLoadBalancerConfig(36, split_tokens=True),
}


def microseconds(run):
    return round(statistics.median(timeit.repeat(run, number=1, repeat=200)) * 1e6)


def measure(balancing):
    mapping = Mapping(2, dist.get_rank(), tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    config = ModelConfig(mapping=mapping, moe_load_balancer=balancing)
    build = partial(create_moe, RenormalizeMoeRoutingMethod(TOP_K), EXPERTS, 32, 32, torch.float32)
    model = torch.nn.ModuleList(build(model_config=config, layer_idx=i) for i in range(LAYERS))
    times = {}
    with MoeLoadBalancer(model) as balancer:
        times[f"a step of {LAYERS} layers"] = microseconds(balancer.step)
        balancer.wait()
        times["a bare all_reduce"] = microseconds(partial(dist.all_reduce, torch.zeros(1)))
        for tokens in (1, 64, 512):
            ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.int()
            times[f"{tokens} tokens"] = microseconds(
                partial(store_of(model[0]).slots.to_slots, ids)
            )
    return times


if __name__ == "__main__":
    with RankPool(2) as pool:
        for name, balancing in CONFIGS.items():
            print(f"{name}, microseconds: {pool.run(measure, balancing)[0]}")
