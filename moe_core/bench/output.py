"""A report as JSON, CSV or a plot."""

import csv
import io
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config.files import PLOT_SUFFIXES, write_whole
from .report import BenchReport, BenchRow, is_grid


def save(report: BenchReport, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in PLOT_SUFFIXES:
        content = _plot(report, suffix[1:])
    else:
        content = (to_json(report) if suffix == ".json" else _to_csv(report)).encode()
    write_whole(path, content)


def to_json(report: BenchReport) -> str:
    return json.dumps(report.to_dict(), indent=1) + "\n"


def _to_csv(report: BenchReport) -> str:
    rows = [_flatten(asdict(row)) for row in report.rows or report.cache_rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, tuple):
            flat[prefix + key] = " ".join(f"{item:.6g}" for item in value)
        elif value is not None:
            flat[prefix + key] = value
    return flat


def _plot(report: BenchReport, file_format: str) -> bytes:
    """Share of the limit against tokens or, for imitated jobs, time against ranks."""
    from matplotlib.figure import Figure

    lines, by_batch = defaultdict(list), is_grid(report)
    for row in report.rows:
        batch = f", batch {row.batch_size}" if by_batch else ""
        lines[_line_name(row) + batch, row.is_peer].append(_point(row))
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, is_peer), points in lines.items():
        style = "o--" if is_peer else "o-"
        axes.plot(*zip(*sorted(points), strict=True), style, label=name, lw=1.2 if is_peer else 2.2)
    ticks = sorted({x for points in lines.values() for x, _ in points})
    axes.set_xscale("log")
    axes.set_xticks(ticks, labels=[str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    if report.settings["scaled_from"]:
        what = "projected" if report.settings["link_speed"] else "of compute, on the busiest rank"
        axes.set(xlabel="Ranks", ylabel=f"Milliseconds per layer, {what}")
    else:
        axes.set(xlabel="Tokens", ylabel="Speed, % of the measured limit")
    title = f"{report.conditions['model']}\n{report.conditions['hardware']}"
    axes.set_title(title, fontsize=9, parse_math=False)
    if lines:
        figure.legend(loc="outside right center", fontsize=8)
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=110)
    return content.getvalue()


def _line_name(row: BenchRow) -> str:
    name = f"{row.candidate}, {row.format}"
    if row.balance_ratio is not None:
        name += f", balance {row.balance_ratio:g}"
    if row.projection:
        name += f", {row.tokens} tokens, EPLB {'on' if row.projection.eplb else 'off'}"
    return name


def _point(row: BenchRow) -> tuple[int, float]:
    if row.projection:
        return row.projection.ranks, row.projection.ms or row.ms
    return row.tokens, 100 * row.share_of_limit
