"""Granite's figures in docs/saving.md. It prints a row of JSON for each format.

    python -m scripts.measure_saving [--formats int8,int4] [--rounds 5]

Every step runs in a process of its own, and its time and peak memory are above the imports'.
"""

import argparse
import hashlib
import json
import statistics
import tempfile
import time
from pathlib import Path

from scripts.measuring import GRANITE, alone, mib


def quantize(name, folder, format_name):
    from moe_core.checkpoint.files import ModelFiles
    from moe_core.config.quant import QUANTIZE_FORMATS
    from moe_core.hf.quantizing import quantize_files

    imports, start = mib("VmHWM"), time.perf_counter()
    report = quantize_files(ModelFiles(name), Path(folder), QUANTIZE_FORMATS[format_name], None)
    return {
        "mib": round(report.bytes_after / 2**20),
        "quantize_seconds": round(time.perf_counter() - start, 1),
        "quantize_peak_mib": round(mib("VmHWM") - imports),
    }


def load(name, format_name=None):
    """The seconds that it takes, and a digest of some logits."""
    import torch

    from moe_core.checkpoint.files import ModelFiles
    from moe_core.hf import load_model

    folder = ModelFiles(name).folder  # so that no time goes to the hub
    start = time.perf_counter()
    model = load_model(folder, quantize=format_name)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits = model(torch.arange(100, 132)[None]).logits.float()
    return seconds, hashlib.sha256(logits.numpy().tobytes()).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--formats", default="int8,fp8,int4,mxfp4,nvfp4")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    for name in args.formats.split(","):
        with tempfile.TemporaryDirectory() as folder:
            row = {"format": name} | alone(quantize, args.model, folder, name)
            seconds, expected = alone(load, args.model, name)
            rounds = [(alone(load, folder), alone(load, args.model)) for _ in range(args.rounds)]
        row |= {
            "quantizing_load_seconds": round(seconds, 1),
            "reopen_seconds": round(statistics.median(saved[0] for saved, _ in rounds), 2),
            "bf16_seconds": round(statistics.median(plain[0] for _, plain in rounds), 2),
            "same_logits": all(saved[1] == expected for saved, _ in rounds),
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
