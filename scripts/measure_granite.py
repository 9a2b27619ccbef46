"""Granite's figures in docs/transformers.md and docs/quantization.md. Each run prints JSON.

    python scripts/measure_granite.py speed [--stock] [--breakdown]
    python scripts/measure_granite.py speed perplexity --quantize int4 [--int8-activations]

Memory is the peak of the process, so measure one configuration in each.
"""

import argparse
import json
import resource
import statistics
import time
from collections import Counter
from pydoc_data.topics import topics

import torch
import transformers

import moe_core.hf
from moe_core import ConfigurableMoE, ModelConfig, QuantConfig

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def load(name, stock, quantize, int8_activations):
    imports = peak_mib()
    if stock:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), {}
    quant = QuantConfig(activation_format="int8" if int8_activations else None)
    model = moe_core.hf.load_model(
        name, torch.bfloat16, model_config=ModelConfig(quant_config=quant), quantize=quantize
    )
    units = [module.backend for module in model.modules() if isinstance(module, ConfigurableMoE)]
    return model, {
        "unit": type(units[0]).__name__,
        "rounds_activations_to": units[0].setup.activation_format,
        "expert_mib": sum(t.nbytes for unit in units for t in unit.weights.values()) / 2**20,
        "peak_mib_above_imports": peak_mib() - imports,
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


class Clock(transformers.generation.BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def step_seconds(model, prompt, new_tokens):
    """How long `generate` takes for each token; the first one includes the prompt."""
    clock = Clock()
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(prompt, do_sample=False, streamer=clock, **lengths)
    return [later - earlier for earlier, later in zip(clock.times, clock.times[1:], strict=False)]


@torch.inference_mode()
def speed(model, text, repeats):
    step_seconds(model, text[:, :16], 4)
    decoding = [step_seconds(model, text[:, :16], 33)[1:] for _ in range(repeats)]
    return {
        "decoding_tokens_per_s": max(1 / statistics.mean(steps) for steps in decoding),
        "prompt_seconds": min(step_seconds(model, text, 1)[0] for _ in range(repeats)),
    }


@torch.inference_mode()
def breakdown(model, text):
    """Milliseconds in each part, for the prompt and for one token after a short prompt."""
    parts = {"experts": "experts", "router": "router", "lm_head": "output head"}
    parts |= dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "attention projections")
    parts |= {"self_attn": "rest of attention"}
    spent, started = Counter(), {}

    def start(module, args):
        started[module] = time.perf_counter()

    for name, module in model.named_modules():
        if part := parts.get(name.rpartition(".")[2]):

            def stop(module, args, output, part=part):
                spent[part] += time.perf_counter() - started[module]

            module.register_forward_pre_hook(start)
            module.register_forward_hook(stop)

    def measure(prompt, new_tokens):
        spent.clear()
        total = sum(step_seconds(model, prompt, new_tokens))
        spent["rest of attention"] -= spent["attention projections"]
        spent["norms, sums and generate"] = total - spent.total()
        return {part: round(1e3 * seconds / new_tokens, 1) for part, seconds in spent.items()}

    return {"prompt_ms": measure(text, 1), "token_ms": measure(text[:, :1], 48)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="+", choices=["speed", "perplexity"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--stock", action="store_true", help="transformers without moe-core")
    parser.add_argument("--quantize")
    parser.add_argument("--int8-activations", action="store_true")
    parser.add_argument("--breakdown", action="store_true", help="time each part as well")
    parser.add_argument("--repeats", type=int, default=3, help="the best one counts")
    args = parser.parse_args()

    model, report = load(args.model, args.stock, args.quantize, args.int8_activations)
    texts = windows(args.model, 4)
    if "perplexity" in args.what:
        report |= perplexity(model, texts)
    if "speed" in args.what:
        report |= speed(model, texts[0], args.repeats)
        report |= breakdown(model, texts[0]) if args.breakdown else {}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
