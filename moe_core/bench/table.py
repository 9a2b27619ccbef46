"""A report for the terminal."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from .report import BenchReport, BenchRow, Projection, is_grid
from .tuning import TuningReport

_Columns = dict[str, Callable[[BenchRow], str]]
_TEXT_COLUMNS = ("Candidate", "Format")
_WIDEST = 400


def print_report(report: BenchReport) -> None:
    limit = report.limit
    rates = f"{limit.bytes_per_s / 1e9:.1f} GB/s and {limit.flops / 1e12:.3g} TFLOP/s"
    for name, text in (report.conditions | {"limit": f"{rates}, by {limit.method}"}).items():
        print(f"{name.capitalize() + ':':<10}{text}")
    rows, show = report.rows, partial(_print_table, with_shapes=is_grid(report))
    show("Milliseconds per layer", rows, _speed_columns())
    compared = [row for row in rows if row.ratios and not row.is_peer]
    show("Times as fast as each peer", compared, _ratio_columns(compared))
    phased = [row for row in rows if row.phases and not row.projection]
    show("Phases, from a pass of their own", phased, _phase_columns(phased))
    projected = [row for row in rows if row.projection]
    title = "PROJECTION, not a measurement: measured compute + counted bytes / link speed"
    show(title, projected, _projection_columns())
    _print_left_out(report)
    if not report.complete:
        print("The sweep was cut short; these are the cases that it finished.")


def print_tuning(report: TuningReport, path: Path) -> None:
    counts = sorted({trial.tokens for trial in report.trials})
    times = {(f"{t.unit} {t.choice}", t.tokens): _figure(t.ms) for t in report.trials}
    table = _new_table(["Candidate", *map(str, counts)])
    for name in dict.fromkeys(name for name, _ in times):
        table.add_row(name, *(times.get((name, count), "") for count in counts))
    entry = report.entry
    print(f"{entry.layer} on {report.hardware}\n\nMilliseconds per layer, by tokens")
    _show(table)
    _print_left_out(report)
    steps = [f"{choice or 'its own choice'} up to {most} tokens" for most, choice in entry.choices]
    print(f"\nWrote {path}: {', '.join([entry.unit, *steps])}")


def _print_left_out(report: BenchReport | TuningReport) -> None:
    for label, notes in (("Not run", report.skipped), ("WRONG OUTPUT", report.failed)):
        for name, reason in notes.items():
            print(f"{label}: {name}: {reason}")


def _new_table(columns: Iterable[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in columns:
        table.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", no_wrap=True)
    return table


def _show(table: Table) -> None:
    # A figure that was cut to fit a narrow terminal would mislead.
    Console(markup=False, highlight=False, emoji=False, width=_WIDEST).print(table)


def _print_table(title: str, rows: Sequence[BenchRow], own: _Columns, *, with_shapes: bool) -> None:
    if not rows:
        return
    case: _Columns = {
        "Ranks": partial(_projected, lambda p: str(p.ranks)),
        "EPLB": partial(_projected, lambda p: "on" if p.eplb else "off"),
        "Tokens": partial(_tokens, with_shapes),
        "Balance": lambda row: "" if row.balance_ratio is None else f"{row.balance_ratio:g}",
    }
    names: _Columns = {"Candidate": lambda row: row.candidate, "Format": lambda row: row.format}
    columns = {k: cell for k, cell in (case | names | own).items() if any(map(cell, rows))}
    table = _new_table(columns)
    for before, row in zip([None, *rows], rows, strict=False):
        repeats = before is not None and all(c(before) == c(row) for c in case.values())
        table.add_row(*("" if repeats and k in case else cell(row) for k, cell in columns.items()))
    print(f"\n{title}")
    _show(table)


def _speed_columns() -> _Columns:
    return {
        "ms": lambda row: _figure(row.ms),
        "±": lambda row: f"{row.spread_ms / row.ms:.0%}",
        "Limit": lambda row: _figure(row.limit_ms),
        "Share": lambda row: f"{row.share_of_limit:.0%}",
        "TFLOP/s": lambda row: _figure(row.tflops),
        "GB/s": lambda row: _figure(row.gbps),
        "Peak MB": lambda row: _megabytes(row.peak_memory_bytes),
    }


def _ratio_columns(rows: Sequence[BenchRow]) -> _Columns:
    def ratio(peer: str, row: BenchRow) -> str:
        return f"{row.ratios[peer]:.2f}" if peer in row.ratios else ""

    return {peer: partial(ratio, peer) for row in rows for peer in row.ratios}


def _phase_columns(rows: Sequence[BenchRow]) -> _Columns:
    def ms(phase: str, row: BenchRow) -> str:
        return _figure(row.phases[phase].ms) if phase in row.phases else ""

    def sent(phase: str, row: BenchRow) -> str:
        count = row.phases[phase].bytes if phase in row.phases else 0
        return f"{count:,.0f}" if count else ""

    phases = dict.fromkeys(phase for row in rows for phase in row.phases)
    times: _Columns = {f"{phase} ms": partial(ms, phase) for phase in phases}
    total: _Columns = {"Tokens/s": lambda row: f"{row.tokens_per_s:,.0f}"}
    return times | {f"{phase} bytes": partial(sent, phase) for phase in phases} | total


def _projection_columns() -> _Columns:
    cells: dict[str, Callable[[Projection], str]] = {
        "Slots": lambda p: str(p.slots),
        "Rank balance": lambda p: f"{p.balance:.2f}",
        "Dispatch MB": lambda p: _figure(p.dispatch_bytes / 1e6),
        "Combine MB": lambda p: _figure(p.combine_bytes / 1e6),
        "Projected ms": lambda p: _figure(p.ms) if p.ms else "",
        "Tokens/s": lambda p: f"{p.tokens_per_s:,.0f}" if p.tokens_per_s else "",
    }
    return {name: partial(_projected, cell) for name, cell in cells.items()}


def _projected(cell: Callable[[Projection], str], row: BenchRow) -> str:
    return cell(row.projection) if row.projection else ""


def _tokens(with_shapes: bool, row: BenchRow) -> str:
    is_plain = not with_shapes and 1 in (row.batch_size, row.seq_len)
    return str(row.tokens) if is_plain else f"{row.batch_size} x {row.seq_len}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _megabytes(count: float | None) -> str:
    return "" if count is None else f"{count / 1e6:.1f}"
