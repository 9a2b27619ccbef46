"""Granite's figures in docs/quantization.md. Each run prints JSON.

    python -m scripts.measure_granite --quantize int4 [--quantize-dense int4] [--int8-activations]

Memory is the peak of the process, so measure one configuration in each.
"""

import argparse
import json
import time
from pydoc_data.topics import topics

import torch
import transformers

import moe_core.hf
from moe_core import ConfigurableMoE, ModelConfig, QuantConfig
from scripts.measuring import GRANITE, mib

WINDOW = 512


def load(name, quantize, quantize_dense, int8_activations):
    imports, start = mib("VmHWM"), time.perf_counter()
    quant = QuantConfig(activation_format="int8" if int8_activations else None)
    formats = {"quantize": quantize, "quantize_dense": quantize_dense}
    model = moe_core.hf.load_model(name, model_config=ModelConfig(quant_config=quant), **formats)
    units = [module.backend for module in model.modules() if isinstance(module, ConfigurableMoE)]
    return model, {
        "load_seconds": time.perf_counter() - start,
        "expert_mib": sum(t.nbytes for unit in units for t in unit.weights.values()) / 2**20,
        "peak_mib_above_imports": mib("VmHWM") - imports,
    }


def windows(name, count):
    """Evenly spaced pieces of the language reference that ships with Python."""
    text = "\n".join(dict.fromkeys(topics[topic] for topic in sorted(topics)))
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    step = ids.shape[1] // count
    return [ids[:, start : start + WINDOW] for start in range(0, step * count, step)]


@torch.inference_mode()
def perplexity(model, texts):
    return {"perplexity": torch.stack([model(t, labels=t).loss for t in texts]).mean().exp().item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--quantize")
    parser.add_argument("--quantize-dense")
    parser.add_argument("--int8-activations", action="store_true")
    args = parser.parse_args()

    model, report = load(args.model, args.quantize, args.quantize_dense, args.int8_activations)
    print(json.dumps(report | perplexity(model, windows(args.model, 4)), indent=2))


if __name__ == "__main__":
    main()
