"""The planning figures of docs/eplb.md.

    python scripts/eplb_figures.py balance TRACE... [--peer eplb.py]
    python scripts/eplb_figures.py speed [--peer eplb.py]

A trace is a file from `moe-core eplb record`, or a safetensors file whose tensors are expert ids
[batches, layers, tokens, top_k], one for each text. `--peer` is a Python file with DeepSeek's
`rebalance_experts`; it is run, so name only one that you trust.
"""

import argparse
import runpy
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from moe_core.eplb import plan_placement, split_tokens
from moe_core.eplb.loads_file import read_loads
from moe_core.eplb.metrics import balance, moved_share, rank_loads
from moe_core.eplb.offline import split_balance


def read_counts(path):
    """[batches, layers, experts]. The layers of several texts follow one another."""
    texts = list(load_file(path).values())
    if texts[0].ndim != 4:
        return read_loads(path).counts
    ids = np.concatenate(texts, axis=1)
    return (ids[..., None] == np.arange(int(ids.max()) + 1)).sum(axis=(2, 3))


def print_balance(counts, ranks, slots, name, plan):
    """Plan on the first half of the batches, and judge on the second."""
    early, late = np.array_split(counts, 2)
    first, second = early.sum(axis=0, dtype=float), late.sum(axis=0, dtype=float)
    placement = plan(first, slots, ranks)
    again = plan(second, slots, ranks, current=placement)
    figures = {
        "planned": balance(rank_loads(first, placement, ranks)),
        "next": np.array([balance(rank_loads(batch, placement, ranks)) for batch in late]),
        "next, split": split_balance(late, placement, ranks),
        "replanned": balance(rank_loads(second, again, ranks)),
        "moved": moved_share(placement, again, ranks),
    }
    print(
        f"{ranks}x{slots // ranks} {name}:", *(f"{k} {v.mean():.4f};" for k, v in figures.items())
    )


def print_speed(ranks, slots, planners):
    rng = np.random.default_rng(0)
    loads = (rng.lognormal(0, 0.8, (58, 256)) * 1000).round()
    later = (loads * rng.lognormal(0, 0.3, loads.shape)).round()
    for name, plan in planners.items():
        placements = []
        seconds = best_time(lambda p=plan, out=placements: out.append(p(loads, slots, ranks)))
        quality = balance(rank_loads(loads, placements[0], ranks)).mean()
        print(f"{slots} slots, {ranks} ranks, {name}: {seconds:.3f} s, balance {quality:.4f}")
    current = plan_placement(loads, slots, ranks)
    again = best_time(partial(plan_placement, later, slots, ranks, current=current))
    splits = [best_time(partial(split_tokens, *layer, ranks)) for layer in zip(later, current)]  # noqa: B905
    print(f"  replanning {again:.3f} s; split_tokens {np.mean(splits) * 1e3:.2f} ms", end="")
    print(f", slowest layer {max(splits) * 1e3:.2f} ms")


def best_time(run):
    first = timeit.timeit(run, number=1)
    return first if first > 1 else min(first, *timeit.repeat(run, number=1, repeat=2))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["balance", "speed"])
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--peer")
    options = parser.parse_args()
    planners = {"moe-core": lambda *args, **kwargs: plan_placement(*args, **kwargs).numpy()}
    if options.peer:
        peer = runpy.run_path(options.peer)["rebalance_experts"]
        planners["peer"] = lambda loads, slots, ranks, current=None: peer(
            torch.from_numpy(loads), slots, 1, 1, ranks
        )[0].numpy()

    if options.what == "speed":
        for ranks, slots in ((32, 288), (144, 288), (320, 320)):
            print_speed(ranks, slots, planners)
        return
    if not options.traces:
        parser.error("balance needs a trace")
    counts = np.concatenate([read_counts(path) for path in options.traces], axis=1)
    for ranks in (4, 8, 16):
        slots = (counts.shape[2] // ranks + 1) * ranks
        for name, plan in planners.items():
            print_balance(counts, ranks, slots, name, plan)


if __name__ == "__main__":
    main()
