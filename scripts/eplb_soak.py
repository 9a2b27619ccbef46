"""Many steps on two ranks, with experts moving and batch sizes changing. Memory must stay flat.

    python -m scripts.eplb_soak [STEPS]

It reads /proc, so it needs Linux.
"""

import os
import random
import sys
import threading

import torch
import torch.distributed as dist

from moe_core import Mapping, ModelConfig, create_moe
from moe_core.eplb import MoeLoadBalancer, MoeLoadBalancerConfig
from moe_core.routing import RenormalizeMoeRoutingMethod
from moe_core.testing.ranks import RankPool
from scripts.measuring import mib

EXPERTS, HIDDEN, WIDTH = 8, 64, 32
MOST_GROWTH_MIB = 2


def build(config):
    routing = RenormalizeMoeRoutingMethod(2)
    moe = create_moe(routing, EXPERTS, HIDDEN, WIDTH, torch.float32, model_config=config)
    torch.manual_seed(0)
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    keys = ((f"{e}.{name}.weight", shape) for e in range(EXPERTS) for name, shape in shapes.items())
    moe.load_weights({key: torch.randn(shape) / 8 for key, shape in keys})
    return moe


def soak(steps):
    rank = dist.get_rank()
    mapping = Mapping(2, rank, tp_size=2, moe_ep_size=2, enable_attention_dp=True)
    balancing = MoeLoadBalancerConfig(10, layer_updates_per_iter=1)
    moe = build(ModelConfig(mapping=mapping, moe_load_balancer=balancing))
    alone = build(ModelConfig())
    sizes, samples = random.Random(rank), []
    torch.manual_seed(rank)
    with MoeLoadBalancer(moe, decay=0.8) as balancer:
        for step in range(1, steps + 1):
            tokens = sizes.choice((0, 1, sizes.randrange(200)))
            x, logits = torch.randn(tokens, HIDDEN), torch.randn(tokens, EXPERTS)
            logits[:, random.Random(step // 10).sample(range(EXPERTS), 3)] += 2
            torch.testing.assert_close(moe(x, logits), alone(x, logits))
            balancer.step()
            if step % (steps // 10) == 0:
                balancer.wait()
                files = len(os.listdir("/proc/self/fd"))
                samples.append((round(mib("VmRSS"), 1), files, threading.active_count()))
        return samples, balancer.report()


if __name__ == "__main__":
    with RankPool(2) as pool:
        results = pool.run(soak, int(sys.argv[1]) if sys.argv[1:] else 10_000, limit=86_400)
    for rank, (samples, report) in enumerate(results):
        print(f"rank {rank}: (MiB, open files, threads) after each tenth: {samples}")
        print(f"  {report.layer_updates} updates, {report.failed_rounds} failed rounds")
        if samples[-1][0] - samples[1][0] > MOST_GROWTH_MIB or report.failed_rounds:
            sys.exit("memory grew, or a round failed")
