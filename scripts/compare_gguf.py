"""Granite's GGUF files beside llama.cpp: the figures in docs/gguf.md. It prints Markdown tables.

scripts/get_llama_cpp.sh build/llama
python -m scripts.compare_gguf build/llama speed perplexity memory
"""

import argparse
from pathlib import Path

from moe_core import ModelConfig, QuantConfig
from moe_core.dense.packed_weight import PackedWeight
from moe_core.eplb.layers import layers_of
from moe_core.hf import load_model, load_tokenizer
from scripts.compare_llama_cpp import our_perplexity, speed, their_perplexity, windows_of_text
from scripts.measuring import alone, mib

TYPES = ("Q8_0", "Q4_K_M", "Q5_K_M", "Q3_K_M", "IQ4_XS")
INT8 = ModelConfig(quant_config=QuantConfig(activation_format="int8"))  # as llama.cpp computes


def weight_bytes(model):
    tensors = [t for layer in layers_of(model).values() for t in layer.backend.weights.values()]
    for tensor in model.parameters():
        is_packed = isinstance(tensor, PackedWeight)
        tensors += tensor.source.matrix._stored.values() if is_packed else [tensor]
    return sum(tensor.nbytes for tensor in tensors)


def memory(path):
    """The weights, and the growth of the process once the model's code has been imported."""
    from transformers import GraniteMoeForCausalLM  # noqa: F401

    before = mib("VmRSS")
    model = load_model(path)
    return weight_bytes(model) / 2**20, mib("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="as given to get_llama_cpp.sh")
    parser.add_argument("what", nargs="+", choices=["speed", "perplexity", "memory"])
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, for perplexity")
    args = parser.parse_args()

    paths = {name: args.folder / f"granite-{name}.gguf" for name in TYPES}
    text, ids = windows_of_text(load_tokenizer(paths["Q8_0"]), args.windows)
    if "speed" in args.what:
        models = {"Q4_K_M": load_model(paths["Q4_K_M"], model_config=INT8)}
        speed(args.folder, models, {"Q4_K_M": "Q4_K_M"}, ids, args.rounds)
    if "perplexity" in args.what:
        print("| File | llama.cpp | Weight-only | int8 activations |\n|---|---:|---:|---:|")
        for name, path in paths.items():
            theirs = their_perplexity(args.folder, name, text, len(ids))
            ours = (our_perplexity(load_model(path, model_config=c), ids) for c in (None, INT8))
            cells = " | ".join(f"{value / theirs - 1:+.2%}" for value in ours)
            print(f"| {name} | {theirs:.3f} | {cells} |", flush=True)
    if "memory" in args.what:
        print("| File | MiB | Weights | Peak |\n|---|---:|---:|---:|")
        for name, path in paths.items():
            size = path.stat().st_size / 2**20
            cells = " | ".join(f"{value / size:.2f}x" for value in alone(memory, path))
            print(f"| {name} | {size:.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
