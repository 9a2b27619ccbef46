"""The figures for two CPU ranks in docs/performance.md. It prints a row of JSON for each size.

    python scripts/measure_ranks.py [--tokens 1,8,512] [--rounds 9]

The layers have Granite's shape. All contenders get the same tokens, and take turns.
"""

import argparse
import functools
import json
import statistics
import time

import torch
import torch.distributed as dist

from moe_core import Mapping, ModelConfig, create_moe
from moe_core.comm import TokenBatch
from moe_core.routing import RenormalizeMoeRoutingMethod
from moe_core.testing.ranks import RankPool

EXPERTS, TOP_K, HIDDEN, WIDTH = 32, 8, 1024, 512
LAYERS = 6  # 600 MB, so that no cache holds the weights
# A strategy, and the number of ranks that split each expert.
ON_RANKS = {
    "gloo": ("ALLTOALL", 1),
    "shared_memory": ("SHARED_MEMORY", 1),
    "shared_memory_tp": ("SHARED_MEMORY", 2),
}


def random_expert(index):
    generator = torch.Generator().manual_seed(index)
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    return {
        f"{name}.weight": (torch.randn(shape, generator=generator) / 32).bfloat16()
        for name, shape in shapes.items()
    }


@functools.cache
def layers_of(name):
    mapping, method = Mapping(), None
    if name in ON_RANKS:
        method, tp = ON_RANKS[name]
        # A group of its own: once a group has shared memory, all its counts travel that way.
        layout = {"moe_tp_size": tp, "enable_attention_dp": True, "group": dist.new_group()}
        mapping = Mapping(2, dist.get_rank(), tp_size=2, **layout)
    shape = RenormalizeMoeRoutingMethod(TOP_K), EXPERTS, HIDDEN, WIDTH, torch.bfloat16
    options = {"model_config": ModelConfig(mapping=mapping), "communication_method": method}
    layers, read = (
        [create_moe(*shape, **options) for _ in range(LAYERS)],
        functools.cache(random_expert),
    )
    for layer in layers:
        layer.load_experts(read)
    return layers


def inputs(tokens, seed):
    """Both ranks' rows, or this rank's."""
    generator = torch.Generator().manual_seed(seed)
    x, logits = (torch.randn(2, tokens, n, generator=generator) for n in (HIDDEN, EXPERTS))
    own = slice(dist.get_rank(), dist.get_rank() + 1) if dist.is_initialized() else slice(None)
    return x[own].flatten(0, 1).bfloat16(), logits[own].flatten(0, 1)


def mean_ms(calls):
    with torch.inference_mode():
        calls[-1]()  # which also brings the ranks together
        start = time.perf_counter()
        for call in calls:
            call()
    return (time.perf_counter() - start) / len(calls) * 1e3


def time_layers(name, tokens):
    layers = layers_of(name) * max(16 // tokens, 1)
    return mean_ms([functools.partial(layer, *inputs(tokens, i)) for i, layer in enumerate(layers)])


def time_exchange(name, tokens):
    """The counts, the dispatch and the combine of one call, with nothing between them."""
    comm, (x, logits) = layers_of(name)[0].comm, inputs(tokens, 0)
    weights, ids = logits.topk(TOP_K)
    batch = TokenBatch(x=x, x_sf=None, slot_ids=ids.int(), weights=weights)

    def exchange():
        comm.all_gather_bytes(str(tokens).encode())
        sent = comm.dispatch(batch, [tokens] * 2, False)
        comm.combine(sent, sent.wait().x, x.dtype).wait()

    return mean_ms([exchange] * 50)


def one_round(pool, tokens):
    times = {}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times[f"{threads}_threads"] = time_layers("alone", tokens)
    time.sleep(0.3)  # until this process's threads have stopped spinning
    for name in ON_RANKS:
        times[name] = max(pool.run(time_layers, name, tokens))
    for name in ("gloo", "shared_memory"):
        times[f"{name}_exchange"] = max(pool.run(time_exchange, name, tokens))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", default="1,8,512", help="on each rank")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with RankPool(2) as pool:
        for tokens in map(int, args.tokens.split(",")):
            rounds = [one_round(pool, tokens) for _ in range(args.rounds)]
            ms = {name: round(statistics.median(r[name] for r in rounds), 3) for name in rounds[0]}
            print(json.dumps({"tokens_a_rank": tokens, "ms": ms}), flush=True)


if __name__ == "__main__":
    main()
