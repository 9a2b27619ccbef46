"""The figures in docs/training.md, for Granite.

python -m scripts.measure_training layer adapters step
"""

import argparse
import statistics
import time
from functools import partial

import peft
import torch
import transformers

from moe_core import ModelConfig, MoeLoraConfig, QuantConfig, create_moe
from moe_core.config.quant import QUANTIZE_FORMATS
from moe_core.hf import load_model
from moe_core.routing import RenormalizeMoeRoutingMethod
from scripts.measuring import GRANITE

E, K, H, I = 32, 8, 1024, 512  # noqa: E741
SHAPES = {"w1": (I, H), "w3": (I, H), "w2": (H, I)}
FORMATS = (None, "int4")


def seconds(calls, rounds):
    """Each call's median, taking them in turn."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def random_layer(quantize, **config):
    quant = quantize and QuantConfig(weight_format=QUANTIZE_FORMATS[quantize])
    config = ModelConfig(quant_config=quant, **config)
    moe = create_moe(RenormalizeMoeRoutingMethod(K), E, H, I, torch.bfloat16, model_config=config)
    expert = {
        f"{name}.{suffix}": tensor
        for name, shape in SHAPES.items()
        for suffix, tensor in moe.problem.weight_format.quantize(
            torch.randn(shape) / 32, name
        ).items()
    }
    moe.load_experts(lambda _: expert)
    return moe


def routed(tokens, dtype=torch.bfloat16):
    weights, ids = torch.randn(tokens, E).topk(K)
    x, weights = torch.randn(tokens, H).to(dtype), weights.softmax(dim=1).to(dtype)
    return x.requires_grad_(), ids, weights.requires_grad_()


def both_passes(run, x, ids, weights):
    torch.autograd.grad(run(x, ids, weights), (x, weights), x.detach())


def layer():
    """At 512 tokens, with frozen experts."""
    calls = {}
    for quantize in FORMATS:
        run, inputs = random_layer(quantize).forward_routed, routed(512)
        calls[f"{quantize or 'bf16'}, forward"] = partial(torch.no_grad()(run), *inputs)
        calls[f"{quantize or 'bf16'}, both"] = partial(both_passes, run, *inputs)
    for dtype in (torch.bfloat16, torch.float32):
        for name in ("eager", "grouped_mm"):
            config = transformers.MixtralConfig(
                num_local_experts=E, hidden_size=H, intermediate_size=I, experts_implementation=name
            )
            experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
            for parameter in experts.requires_grad_(False).parameters():
                parameter.normal_(0, 1 / 32)
            run = partial(both_passes, experts.to(dtype), *routed(512, dtype))
            calls[f"transformers' {name}, {dtype}, both"] = run
    for name, found in seconds(calls, 9).items():
        print(f"{name}: {1e3 * found:.1f} ms")


@torch.no_grad()
def adapters():
    """Eight of rank 16, among 64 tokens. Several layers, so that none stays in the cache."""
    for quantize in FORMATS:
        lora = MoeLoraConfig(max_adapters=8, max_rank=16)
        layers = [(random_layer(quantize, lora=lora), routed(64)) for _ in range(4)]
        factors = {f"{name}.lora_A": torch.randn(E, 16, k) / 32 for name, (_, k) in SHAPES.items()}
        factors |= {f"{name}.lora_B": torch.randn(E, n, 16) / 32 for name, (n, _) in SHAPES.items()}
        for moe, _ in layers:
            for index in range(8):
                moe.load_adapter(index, factors)

        def run(ids, layers=layers):
            for moe, inputs in layers:
                moe.forward_routed(*inputs, adapter_ids=ids)

        calls = {"none": partial(run, None), "eight": partial(run, torch.arange(64) % 8)}
        none, eight = (1e3 * found / len(layers) for found in seconds(calls, 30).values())
        print(f"{quantize or 'bf16'}: {none:.2f} ms, and {eight / none:.2f}x with adapters")


def step():
    """Of the whole model at 512 tokens, with rank-8 LoRA on the experts."""
    ids, stock = torch.randint(40000, (1, 512)), transformers.AutoModelForCausalLM.from_pretrained
    loaders = {f"ours, {q or 'bf16'}": partial(load_model, quantize=q) for q in FORMATS}
    loaders |= {f"stock, {dtype}": partial(stock, dtype=dtype) for dtype in ("bfloat16", "float32")}
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    for name, load in loaders.items():
        lora = peft.LoraConfig(r=8, target_modules=[], target_parameters=targets)
        model = peft.get_peft_model(load(GRANITE), lora).train()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, lr=1e-5)

        def run(model=model, optimizer=optimizer):
            model(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        print(f"{name}: {seconds({name: run}, 2)[name]:.2f} s", flush=True)
        del model, optimizer, run


def main():
    steps = {one.__name__: one for one in (layer, adapters, step)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", nargs="+", choices=steps)
    for name in parser.parse_args().what:
        torch.manual_seed(0)
        steps[name]()


if __name__ == "__main__":
    main()
