"""`moe-core check`: hold execution units and strategies to their contracts."""

import faulthandler
import functools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from rich.status import Status

    from moe_core.testing import CaseResult

app = typer.Typer()

_FAILED, _NOTHING_RAN = 1, 3


@app.command()
def check(
    units: Annotated[
        list[str] | None,
        typer.Argument(help="Units, families, strategies or module:Class. All units if left out."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to run, such as cuda.")] = "cpu",
    ranks: Annotated[int, typer.Option(help="Also check every layout on this many ranks.")] = 1,
    checks: Annotated[
        list[str] | None, typer.Option("--check", help="Only this check. May be repeated.")
    ] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Only this weight format. May be repeated.")
    ] = None,
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", help="Only bf16, fp16 or fp32. May be repeated.")
    ] = None,
    size: Annotated[
        Literal["small", "normal", "large"] | None,
        typer.Option(help="small suits an interpreter; large adds cases that take gigabytes."),
    ] = None,
    case: Annotated[str | None, typer.Option(help="Replay one case of one check.")] = None,
    fuzz: Annotated[
        float, typer.Option(min=0, help="Draw random cases for this many seconds a unit.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the data and the fuzzer.")] = 0,
    record: Annotated[
        Path | None, typer.Option(file_okay=False, help="Save an unfiltered run's evidence here.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every result as JSON.")] = False,
) -> None:
    """Check units, or communication strategies, against an oracle and the layer's rules.

    Exits with 1 if a case failed, and with 3 if a unit that was named could not run here.
    """
    if record and (checks or formats or dtypes or case is not None or fuzz):
        raise ValueError(
            "--record needs the whole kit: leave out --check, --format, --dtype, --case and --fuzz"
        )
    from rich.console import Console

    from moe_contracts import MoEImplBase
    from moe_core.comm import Communication
    from moe_core.resolution import all_units
    from moe_core.testing import check_strategy, check_unit
    from moe_core.testing.hashing import source_hashes
    from moe_core.testing.ranks import RankPool
    from moe_core.testing.records import Record
    from moe_core.testing.report import verdict
    from moe_core.testing.runner import units_named
    from moe_core.testing.strategies import strategy_named

    from ._launch import present_device

    if not faulthandler.is_enabled():
        faulthandler.enable()  # if a kernel crashes the process, the stack names the case
    if any(":" in name for name in units or ()):
        # First, as `python -m` has it: an installed copy would hide the one that is being edited.
        sys.path.insert(0, str(Path.cwd()))
    named: list[tuple[type[MoEImplBase] | type[Communication], ...]] = [
        (strategy,) if (strategy := strategy_named(name)) else units_named(name)
        for name in units or ()
    ] or [all_units()]
    has_strategy = any(issubclass(group[0], Communication) for group in named)
    if has_strategy and (formats or dtypes or size or fuzz or device != "cpu"):
        raise ValueError("a strategy takes no --format, --dtype, --size, --fuzz or --device")
    # Before any run, so that an edit made meanwhile leaves the record stale.
    hashes = {unit: source_hashes(unit) for group in named for unit in group if record}

    reports = {}
    with RankPool(ranks) as pool:
        for unit in dict.fromkeys(unit for group in named for unit in group):
            with Console(stderr=True).status(unit.__name__) as status:
                progress = functools.partial(_show_progress, status, unit.__name__)
                if issubclass(unit, Communication):
                    report = check_strategy(
                        unit,
                        ranks=2 if ranks == 1 else pool,
                        checks=checks or (),
                        case=case,
                        seed=seed,
                        on_result=progress,
                    )
                else:
                    report = check_unit(
                        unit,
                        device=present_device(device),
                        checks=checks or (),
                        formats=formats or (),
                        dtypes=dtypes or (),
                        size=size,
                        ranks=pool,
                        case=case,
                        fuzz_seconds=fuzz,
                        seed=seed,
                        on_result=progress,
                    )
            reports[unit] = report
            if not as_json:
                ran = report.failures or not report.not_run
                typer.echo(report.describe() if ran else verdict(report))
            if record and (report.failures or report.evidence.formats):
                typer.echo(f"wrote {Record.of(unit, report, hashes[unit]).save(record)}", err=True)

    if as_json:
        typer.echo(json.dumps([report.to_dict() for report in reports.values()], indent=1))
    if any(report.failures for report in reports.values()):
        raise typer.Exit(_FAILED)
    if not all(any(reports[unit].passed for unit in group) for group in named):
        raise typer.Exit(_NOTHING_RAN)


def _show_progress(status: "Status", unit: str, result: "CaseResult") -> None:
    status.update(f"{unit}: {result.check}")
