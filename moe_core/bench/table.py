"""A report for the terminal."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from .report import BenchReport, BenchRow, CacheRow, is_grid
from .tuning import TuningReport

_Cells = dict[str, str]  # one row of a table, by column
_TEXT_COLUMNS = ("Candidate", "Format")
_WIDEST = 400


def print_report(report: BenchReport) -> None:
    limit = report.limit
    rates = f"{limit.bytes_per_s / 1e9:.1f} GB/s and {limit.flops / 1e12:.3g} TFLOP/s"
    for name, text in (report.conditions | {"limit": f"{rates}, by {limit.method}"}).items():
        print(f"{name.capitalize() + ':':<10}{text}")
    rows, show = report.rows, partial(_print_table, with_shapes=is_grid(report))
    show("Milliseconds per layer", rows, _speed_cells)
    compared = [row for row in rows if row.ratios and not row.is_peer]
    show("Times as fast as each peer", compared, _ratio_cells)
    phased = [row for row in rows if row.phases and not row.projection]
    phases = dict.fromkeys(phase for row in phased for phase in row.phases)
    show("Phases, from a pass of their own", phased, partial(_phase_cells, phases))
    title = "PROJECTION, not a measurement: measured compute + counted bytes / link speed"
    show(title, [row for row in rows if row.projection], _projection_cells)
    if report.cache_rows:
        print("\nThe routing in order, from an empty cache of experts")
        _print_cells([*map(_cache_cells, report.cache_rows)])
    _print_left_out(report)
    if not report.complete:
        print("The sweep was cut short; these are the cases that it finished.")


def print_tuning(report: TuningReport, path: Path) -> None:
    lines: dict[str, _Cells] = {}
    for trial in report.trials:  # the untuned layer's come first, at every count, ascending
        name = f"{trial.unit} {trial.choice}"
        lines.setdefault(name, {"Candidate": name})[str(trial.tokens)] = _figure(trial.ms)
    entry = report.entry
    print(f"{entry.layer} on {report.hardware}\n\nMilliseconds per layer, by tokens")
    _print_cells(list(lines.values()))
    _print_left_out(report)
    steps = [f"{choice or 'its own choice'} up to {most} tokens" for most, choice in entry.choices]
    print(f"\nWrote {path}: {', '.join([entry.unit, *steps])}")


def _print_left_out(report: BenchReport | TuningReport) -> None:
    for label, notes in (("Not run", report.skipped), ("WRONG OUTPUT", report.failed)):
        for name, reason in notes.items():
            print(f"{label}: {name}: {reason}")


def _print_cells(lines: Sequence[_Cells]) -> None:
    """A column that is empty in every line is left out."""
    names = dict.fromkeys(name for line in lines for name in line)
    columns = [name for name in names if any(line.get(name) for line in lines)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", no_wrap=True)
    for line in lines:
        table.add_row(*(line.get(name, "") for name in columns))
    # A figure that was cut to fit a narrow terminal would mislead.
    Console(markup=False, highlight=False, emoji=False, width=_WIDEST).print(table)


def _print_table(
    title: str, rows: Sequence[BenchRow], cells: Callable[[BenchRow], _Cells], *, with_shapes: bool
) -> None:
    """A case is named only in the first of its lines."""
    lines, previous = [], None
    for row in rows:
        case = _case_cells(row, with_shapes)
        names = {"Candidate": row.candidate, "Format": row.format}
        lines.append(({} if case == previous else case) | names | cells(row))
        previous = case
    if lines:
        print(f"\n{title}")
        _print_cells(lines)


def _case_cells(row: BenchRow, with_shapes: bool) -> _Cells:
    job, is_plain = row.projection, not with_shapes and 1 in (row.batch_size, row.seq_len)
    return ({"Ranks": str(job.ranks), "EPLB": "on" if job.eplb else "off"} if job else {}) | {
        "Tokens": str(row.tokens) if is_plain else f"{row.batch_size} x {row.seq_len}",
        "Balance": "" if row.balance_ratio is None else f"{row.balance_ratio:g}",
    }


def _speed_cells(row: BenchRow) -> _Cells:
    return {
        "ms": _figure(row.ms),
        "±": f"{row.spread_ms / row.ms:.0%}",
        "Limit": _figure(row.limit_ms),
        "Share": f"{row.share_of_limit:.0%}",
        "TFLOP/s": _figure(row.tflops),
        "GB/s": _figure(row.gbps),
        "Peak MB": "" if row.peak_memory_bytes is None else f"{row.peak_memory_bytes / 1e6:.1f}",
    }


def _cache_cells(row: CacheRow) -> _Cells:
    return {
        "Tokens": str(row.tokens),
        "Candidate": row.candidate,
        "Format": row.format,
        "Slots": str(row.slots),
        "Hits": f"{row.hit_rate:.1%}",
        "Read MB": _figure(row.bytes_read / 1e6),
        "ms": _figure(row.ms),
        "GB/s": _figure(row.gbps),
    }


def _ratio_cells(row: BenchRow) -> _Cells:
    return {peer: f"{ratio:.2f}" for peer, ratio in row.ratios.items()}


def _phase_cells(names: Iterable[str], row: BenchRow) -> _Cells:
    """`names` are the phases of all rows, so that every time comes before any count of bytes."""
    phases = [(name, row.phases.get(name)) for name in names]
    times = {f"{name} ms": _figure(p.ms) if p else "" for name, p in phases}
    sent = {f"{name} bytes": f"{p.bytes:,.0f}" if p and p.bytes else "" for name, p in phases}
    return times | sent | {"Tokens/s": f"{row.tokens_per_s:,.0f}"}


def _projection_cells(row: BenchRow) -> _Cells:
    if (job := row.projection) is None:
        return {}
    return {
        "Slots": str(job.slots),
        "Rank balance": f"{job.balance:.2f}",
        "Dispatch MB": _figure(job.dispatch_bytes / 1e6),
        "Combine MB": _figure(job.combine_bytes / 1e6),
        "Projected ms": _figure(job.ms) if job.ms else "",
        "Tokens/s": f"{job.tokens_per_s:,.0f}" if job.tokens_per_s else "",
    }


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")
