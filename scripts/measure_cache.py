"""The figures in docs/memory.md. It needs Linux, and 65 GB of disk for `large`.

python -m scripts.measure_cache build/cache memory speed disk large
"""

import argparse
import json
import mmap
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from moe_core import ModelConfig
from moe_core.eplb.layers import layers_of
from moe_core.hf import load_model, load_tokenizer
from moe_core.store.cache import CacheStats
from scripts.measuring import GRANITE, alone, mib

PROMPT = "Write a short history of the bicycle."
HALF = 24 * 16 * 3 * 1024 * 512 * 2  # of Granite's experts, in bytes


def evict(folder):
    """Takes the files out of the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class ColdClock(transformers.generation.BaseStreamer):
    """Times each step, and evicts `folder` between them."""

    def __init__(self, folder):
        self.folder, self.steps, self.start = folder, [], None

    def put(self, value):
        if self.start is not None:
            self.steps.append(time.perf_counter() - self.start)
        if self.folder:
            evict(self.folder)
        self.start = time.perf_counter()

    def end(self):
        pass


def stats_of(model):
    return sum((moe.cache_stats or CacheStats() for moe in layers_of(model).values()), CacheStats())


@torch.inference_mode()
def decode(model, ids, count, folder=None, **sampling):
    """Tokens a second, after the prompt."""
    settings = {"max_new_tokens": count + 1, "eos_token_id": None, "do_sample": False}
    model.generate(ids, streamer=(clock := ColdClock(folder)), **settings | sampling)
    return count / sum(clock.steps[1:])


def granite(folder, budget):
    return load_model(
        GRANITE, model_config=ModelConfig(expert_cache_dir=folder), expert_memory=budget
    )


def prompt_ids():
    chat, tokenizer = [{"role": "user", "content": PROMPT}], load_tokenizer(GRANITE)
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    ).input_ids


def memory(folder):
    from transformers import GraniteMoeForCausalLM  # noqa: F401

    ids, before = prompt_ids(), mib("VmRSS")
    model = granite(folder / "packed", HALF)
    loading, dense = mib("VmHWM") - before, sum(p.nbytes for p in model.parameters())
    decode(model, ids, 32)
    allowed = (HALF + dense) / 2**20
    print(f"Budget and dense weights: {allowed:.0f} MiB. The process grew by", end=" ")
    print(
        f"{loading / allowed:.3f} of that loading, {(mib('VmHWM') - before) / allowed:.3f} in all"
    )


def speed(folder):
    ids = prompt_ids()
    model = granite(folder / "packed", HALF)
    cold = decode(model, ids, 64, folder)
    print(f"Half resident: {cold:.2f} tokens/s, {stats_of(model).hit_rate:.1%} hits")
    # accelerate gets the same memory: all but the experts of half of the layers.
    places = dict.fromkeys(dict(model.named_parameters(remove_duplicate=False)), "cpu")
    places = {name.removesuffix(".weight"): "cpu" for name in places if ".experts." not in name}
    for layer in range(24):
        places[f"model.layers.{layer}.block_sparse_moe.experts"] = "disk" if layer % 2 else "cpu"
    del model
    source = folder / "source"  # it reads from the checkpoint, so that must be evicted too
    transformers.AutoModelForCausalLM.from_pretrained(GRANITE).save_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, device_map=places | {"model.rotary_emb": "cpu"}, offload_folder=folder / "offloaded"
    )
    for tensor in model.parameters():  # what stays in memory must not be a map of the file
        tensor.data = tensor.data.clone()
    os.sync()
    theirs = decode(model, ids, 8, folder)
    print(f"accelerate: {theirs:.2f} tokens/s. Ratio: {cold / theirs:.2f}")


def read_directly(paths, piece, threads):
    """The disk's bytes a second, for pieces at random places."""
    places = [(path, at) for path in paths for at in range(0, path.stat().st_size - piece, piece)]

    def read(part):
        buffer = mmap.mmap(-1, piece)
        for path, at in part:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            os.preadv(descriptor, [buffer], at)
            os.close(descriptor)

    places, start = random.sample(places, 2**30 // piece), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        [*pool.map(read, [places[i::threads] for i in range(threads)])]
    return 2**30 / (time.perf_counter() - start)


def disk(folder):
    """Every call misses all of its eight experts."""
    model = granite(folder / "packed", HALF // 2)
    layers, paths = layers_of(model).values(), [*folder.rglob("packed/*/*.experts")]
    x, weights, ours, best = torch.randn(1, 1024).bfloat16(), torch.ones(1, 8), [], []
    for ids in torch.arange(32).view(4, 1, 8):
        best.append(max(read_directly(paths, 2**20 * n, t) for n, t in ((1, 8), (3, 4), (16, 2))))
        evict(folder)
        before, start = stats_of(model).bytes_read, time.perf_counter()
        for moe in layers:
            moe.forward_routed(x, ids, weights)
        middle = time.perf_counter()
        for moe in layers:  # now they hit, so this is the products' time
            moe.forward_routed(x, ids, weights)
        seconds = (middle - start) - (time.perf_counter() - middle)
        ours.append((stats_of(model).bytes_read - before) / seconds)
    ours, best = statistics.median(ours), statistics.median(best)
    print(f"Misses: {ours / 1e9:.2f} GB/s. Disk: {best / 1e9:.2f} GB/s")


def write_large(folder):
    """Qwen3-30B-A3B's shape, with random int8 experts in compressed-tensors' form."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=48, head_dim=128, dtype="bfloat16", architectures=["Qwen3MoeForCausalLM"]
    )
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"experts": {"targets": [r"re:.*\.experts\..*"], "weights": weights}},
    }
    with torch.device("meta"):
        shapes = transformers.Qwen3MoeForCausalLM(config).state_dict()
    hidden, width, index = config.hidden_size, config.moe_intermediate_size, {}
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    codes = torch.randint(-127, 128, (2**24,), dtype=torch.int8)

    def write(name, tensors):
        save_file(tensors, folder / name)
        index.update(dict.fromkeys(tensors, name))

    def dense(shape):
        return (torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape)).bfloat16()

    write(
        "dense.safetensors", {k: dense(t.shape) for k, t in shapes.items() if ".experts." not in k}
    )
    for layer in range(config.num_hidden_layers):
        tensors = {}
        for expert in range(config.num_experts):
            for name, (n, k) in sizes.items():
                key = f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight"
                tensors[key] = codes.narrow(0, random.randrange(2**23), n * k).view(n, k).clone()
                tensors[f"{key}_scale"] = torch.full((n, 1), 0.02 / 73, dtype=torch.bfloat16)
        write(f"experts-{layer}.safetensors", tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config.save_pretrained(folder)


def large(folder):
    (source := folder / "large").mkdir(exist_ok=True)
    if not (source / "config.json").exists():
        alone(write_large, source)
    size, start = sum(path.stat().st_size for path in source.iterdir()), time.perf_counter()
    config = ModelConfig(expert_memory="12GiB", expert_cache_dir=folder / "large-packed")
    model = load_model(source, model_config=config)
    print(f"{size / 2**30:.1f} GiB loaded in {time.perf_counter() - start:.0f} s")
    sampling = {"do_sample": True, "top_k": 0}  # greedy text would repeat itself, and its experts
    decode(model, torch.randint(1000, (1, 32)), 8, **sampling)  # fills the cache
    before, rate = stats_of(model), decode(model, torch.tensor([[5]]), 32, **sampling)
    after = stats_of(model)
    hit_rate = CacheStats(after.hits - before.hits, after.misses - before.misses).hit_rate
    print(f"{rate:.2f} tokens/s, {hit_rate:.0%} hits, peak {mib('VmHWM') / 1024:.1f} GiB")


def main():
    steps = {step.__name__: step for step in (memory, speed, disk, large)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the packed copies and checkpoints")
    parser.add_argument("what", nargs="+", choices=steps)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.what:
        steps[name](args.folder)


if __name__ == "__main__":
    main()
