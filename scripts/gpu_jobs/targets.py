"""The speeds that the Triton unit aims at on an H100, beside what the benchmarks measured."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_core.bench import TuningReport

from .kit import TRITON

DECODE, PREFILL = (1, 32), (32768,)
DECODE_TO_PREFILL = (*DECODE, 512, 8192)
FOUR_BIT = ("int4", "mxfp4", "nvfp4")
FP8 = ("fp8:fp8", "FP8_BLOCK_SCALES:fp8")
TRANSFORMERS = ("grouped_mm", "batched_mm")


def targets(folder: Path) -> Iterator[dict[str, Any]]:
    """Each target beside its measurement, which is None if there is none."""

    def row(name: str, tokens: int, weights: str = "") -> dict[str, Any]:
        path = folder / f"{name}.json"
        rows = json.loads(path.read_text())["rows"] if path.exists() else []
        ours = (r for r in rows if r["candidate"].startswith(TRITON) and r["tokens"] == tokens)
        return next((r for r in ours if weights in ("", r["format"].partition(":")[0])), {})

    def speedup(plain: dict[str, Any], quantized: dict[str, Any]) -> float | None:
        return plain["ms"] / quantized["ms"] if plain and quantized else None

    def target(what: str, least: float, measured: float | None) -> dict[str, Any]:
        is_met = None if measured is None else measured >= least
        return {"what": what, "target": least, "measured": measured, "met": is_met}

    prefill = row("sonic-1024", PREFILL[0])
    yield target("bf16 prefill, TFLOP/s", 600, prefill.get("tflops"))
    for name in ("qwen3", "mixtral", "deepseek-v3-ep8"):
        for tokens in DECODE:
            share = row(name, tokens).get("share_of_limit")
            yield target(f"{name}, {tokens} tokens, share of bandwidth", 0.9, share)
    for tokens in DECODE_TO_PREFILL:
        ratios = row("qwen3-transformers", tokens).get("ratios", {})
        # batched_mm runs out of memory on large batches. Without grouped_mm the best is unknown.
        best = min(ratios.values()) if any(p.endswith("grouped_mm") for p in ratios) else None
        yield target(f"qwen3, {tokens} tokens, times transformers' best", 1.5, best)
    for name in (text.partition(":")[0] for text in FP8):
        quantized = row("sonic-1024-fp8", PREFILL[0], name)
        yield target(f"{name} prefill, times bf16", 1.5, speedup(prefill, quantized))
    for name in FOUR_BIT:
        for tokens in DECODE:
            ratio = speedup(row("qwen3", tokens), row("qwen3-4bit", tokens, name))
            yield target(f"{name}, {tokens} tokens, times bf16", 2.5, ratio)


def describe_target(target: dict[str, Any]) -> str:
    verdict = {True: "met", False: "MISSED", None: "not measured"}[target["met"]]
    figure = "" if target["measured"] is None else f"{target['measured']:.3g}"
    return f"{target['what']:<52}{figure:>8}  of {target['target']:<5} {verdict}"


def describe_choices(report: TuningReport) -> Iterator[str]:
    """For each token count, the three fastest choices, as a share of the untuned time."""
    for tokens in sorted({trial.tokens for trial in report.trials}):
        trials = (trial for trial in report.trials if trial.tokens == tokens and trial.choice)
        fastest = sorted(trials, key=lambda trial: trial.relative)[:3]
        yield f"{tokens} tokens: " + ", ".join(f"{t.choice} {t.relative:.2f}" for t in fastest)
