"""Fine-tunes Granite's experts with LoRA while they stay in 4 bits, and saves the adapter.

python examples/fine_tune/fine_tune.py granite-lora [--text-file notes.txt]
"""

import argparse
import resource
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch

from moe_core.hf import load_model, load_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW, HELD_OUT = 512, 2  # tokens in a step, and windows that are never trained on


def windows_of(text):
    ids = torch.tensor(load_tokenizer(GRANITE)(text).input_ids)
    if len(ids) < WINDOW * (HELD_OUT + 1):
        raise SystemExit(
            f"the text has {len(ids)} tokens, and {WINDOW * (HELD_OUT + 1)} are needed"
        )
    windows = ids.unfold(0, WINDOW, WINDOW)
    return windows[torch.randperm(len(windows)), None]


@torch.no_grad()
def mean_loss(model, windows):
    model.eval()
    return sum(model(ids, labels=ids).loss.item() for ids in windows) / len(windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a folder for the adapter")
    parser.add_argument("--text-file", type=Path, help="default: Python's help on special methods")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()

    torch.manual_seed(0)
    text = args.text_file.read_text(encoding="utf-8") if args.text_file else topics["specialnames"]
    held_out, training = windows_of(text).tensor_split([HELD_OUT])
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=targets)
    model = load_model(GRANITE, quantize="int4")
    model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, lora)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)

    print(f"Held-out loss before: {mean_loss(model, held_out):.3f}")
    model.train()
    for step in range(args.steps):
        ids, start = training[step % len(training)], time.perf_counter()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"Step {step + 1}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s")
    print(f"Held-out loss after: {mean_loss(model, held_out):.3f}")
    model.save_pretrained(args.output)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in KiB on Linux
    print(f"Peak memory: {peak / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
