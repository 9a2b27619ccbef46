"""Granite beside llama.cpp: the figures in docs/performance.md. It prints Markdown tables.

scripts/get_llama_cpp.sh build/llama
python -m scripts.compare_llama_cpp build/llama speed perplexity
"""

import argparse
import json
import re
import statistics
import subprocess
import sysconfig
import time
import zlib
from importlib.metadata import distribution
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import moe_core.hf
from moe_core import ModelConfig, QuantConfig
from scripts.measuring import GRANITE

PEERS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_K_M"}  # our setting: llama.cpp's file
WINDOW, WINDOWS, NEW_TOKENS, BATCH = 512, 32, 32, 16


def load(setting):
    if setting == "bf16":
        return moe_core.hf.load_model(GRANITE)
    config = ModelConfig(quant_config=QuantConfig(activation_format="int8"))
    return moe_core.hf.load_model(
        GRANITE, model_config=config, quantize=setting, quantize_dense=setting
    )


def windows_of_text(tokenizer, count):
    """Equal parts of prose, Python, C and licences, from files that come with Python and torch."""
    paths = {name: Path(path) for name, path in sysconfig.get_paths().items()}
    licences = [file for file in distribution("transformers").files if file.name == "LICENSE"]
    licences += [paths["stdlib"] / "LICENSE.txt"]
    headers = [paths["include"] / name for name in ("abstract.h", "object.h")]
    kinds = [
        "\n".join(topics[name] for name in ("types", "execmodel")),
        (paths["stdlib"] / "argparse.py").read_text(encoding="utf-8"),
        "\n".join(path.read_text(encoding="utf-8") for path in headers),
        "\n".join(file.read_text(encoding="utf-8") for file in licences),
    ]
    share = WINDOW * count // len(kinds) + 16
    parts = [tokenizer(text).input_ids[:share] for text in kinds]
    text = "\n".join(tokenizer.batch_decode(parts, clean_up_tokenization_spaces=False))
    return text, torch.tensor(tokenizer(text).input_ids[: count * WINDOW]).view(count, WINDOW)


def run_tool(folder, tool, peer, *options):
    model = folder / f"granite-{peer}.gguf"
    command = [folder / "build/bin" / tool, "-m", model, "-t", torch.get_num_threads(), *options]
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)


class Clock(transformers.generation.BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


@torch.inference_mode()
def our_speeds(model, ids):
    def times(prompt, new_tokens):
        clock, mask = Clock(), torch.ones_like(prompt)
        settings = {"max_new_tokens": new_tokens, "eos_token_id": None, "do_sample": False}
        model.generate(prompt, attention_mask=mask, streamer=clock, **settings)
        return clock.times

    def decoding(batch):
        _, first, *_, last = times(ids[:batch, :1], NEW_TOKENS + 1)
        return batch * NEW_TOKENS / (last - first)

    times(ids[:1], 2)  # llama-bench warms up too
    start, end = times(ids[:1], 1)
    return {"prompt": WINDOW / (end - start), "decoding": decoding(1), "batch": decoding(BATCH)}


def their_speeds(folder, peer):
    options = "-p", WINDOW, "-n", NEW_TOKENS, "-r", 1, "-o", "json"
    prompt, decoding = json.loads(run_tool(folder, "llama-bench", peer, *options).stdout)
    options = "-c", 2048, "-npp", 1, "-ntg", NEW_TOKENS, "-npl", BATCH, "--output-format", "jsonl"
    batch = json.loads(run_tool(folder, "llama-batched-bench", peer, *options).stdout)
    return {"prompt": prompt["avg_ts"], "decoding": decoding["avg_ts"], "batch": batch["speed_tg"]}


def speed(folder, models, peers, ids, rounds):
    print("| Tokens a second | Weights | Ours | llama.cpp | Ratio | Over the rounds |")
    print("|---|---|---:|---:|---:|---:|")
    pairs = {setting: [] for setting in models}
    for _ in range(rounds):
        for setting, model in models.items():
            pairs[setting].append((our_speeds(model, ids), their_speeds(folder, peers[setting])))
    for what in ("decoding", "prompt", "batch"):
        for setting, found in pairs.items():
            ours, theirs = (statistics.median(pair[i][what] for pair in found) for i in (0, 1))
            ratios = [a[what] / b[what] for a, b in found]
            print(
                f"| {what} | {setting}, {peers[setting]} | {ours:.1f} | {theirs:.1f} | "
                f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
            )


@torch.inference_mode()
def our_perplexity(model, ids):
    """As llama-perplexity has it: only the second half of each window is scored."""
    losses = []
    for window in ids:
        logits = model(window[None], logits_to_keep=WINDOW // 2).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), window[-len(logits) :]))
    return torch.stack(losses).mean().exp().item()


def their_perplexity(folder, peer, text, windows):
    """It takes minutes and never changes, so the tool's output is kept beside the model."""
    file = folder / f"text-{zlib.crc32(text.encode()):08x}.txt"
    log = file.with_suffix(f".{peer}.log")
    if not log.exists():
        file.write_text(text + "\n", encoding="utf-8")  # the tool drops a last newline
        options = "-f", file, "-c", WINDOW, "--chunks", windows, "--no-escape"
        done = run_tool(folder, "llama-perplexity", peer, *options)
        log.write_text(done.stdout + done.stderr, encoding="utf-8")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log.read_text(encoding="utf-8"))[1])


def perplexity(folder, models, ids, text):
    print("| Perplexity | Ours | Rise | llama.cpp | Rise |\n|---|---:|---:|---:|---:|")
    first = None
    for setting, model in models.items():
        both = our_perplexity(model, ids), their_perplexity(folder, PEERS[setting], text, len(ids))
        first = first or both
        cells = (f"{a:.4f} | {a / b - 1:+.2%}" for a, b in zip(both, first, strict=True))
        print(f"| {setting}, {PEERS[setting]} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="as given to get_llama_cpp.sh")
    parser.add_argument("what", nargs="+", choices=["speed", "perplexity"])
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    args = parser.parse_args()

    text, ids = windows_of_text(transformers.AutoTokenizer.from_pretrained(GRANITE), WINDOWS)
    models = {setting: load(setting) for setting in PEERS}
    if "speed" in args.what:
        speed(args.folder, models, PEERS, ids, args.rounds)
    if "perplexity" in args.what:
        perplexity(args.folder, models, ids, text)


if __name__ == "__main__":
    main()
