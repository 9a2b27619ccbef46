"""`moe-core backends`: the units, whether each can run here, and what is known about it."""

import json
from typing import Annotated, Any

import typer

app = typer.Typer()


@app.command()
def backends(
    device: Annotated[
        str | None, typer.Option(help="Ask about this device only. By default: the CPU and a GPU.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the execution units. For each: whether it can run here, and the evidence for it."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from moe_core.resolution.discovery import all_strategies

    rows = _describe_units(device)
    if as_json:
        typer.echo(json.dumps(rows, indent=1))
        return
    table = Table(
        "Unit", "Family", "Available", "Evidence", box=box.HORIZONTALS, show_lines=True, padding=0
    )
    for column in table.columns[:2]:
        column.no_wrap = True
    for column in table.columns[2:]:
        column.overflow = "fold"  # a reason may hold a command, which must not be cut short
    for row in rows:
        places: dict[str, list[str]] = {}
        for record in row["evidence"]:
            claim = f"stale ({record['claim']})" if record["stale"] else record["claim"]
            places.setdefault(claim, []).append(record["architecture"])
        evidence = "\n".join(f"{claim}: {', '.join(where)}" for claim, where in places.items())
        available = "yes" if row["available"] else f"no: {row['reason']}"
        table.add_row(*map(Text, (row["name"], row["family"], available, evidence or "none")))
    Console().print(table)
    print("Strategies:", ", ".join(strategy.name for strategy in all_strategies()))


def _describe_units(device: str | None) -> list[dict[str, Any]]:
    from moe_core.resolution import all_units, detect_environment
    from moe_core.resolution.discovery import broken_plugins
    from moe_core.testing.records import shipped_records
    from moe_core.testing.subject import Subject

    from ._launch import present_device

    devices = present_device(device), present_device(device or "cpu")
    machines = {place: detect_environment(place) for place in devices}
    records = shipped_records()
    rows = []
    for unit in all_units():
        reasons = [Subject(unit=unit, device=d, environment=e).refusal for d, e in machines.items()]
        evidence = [
            {
                "claim": r.claim,
                "label": r.label,
                "architecture": r.architecture,
                "formats": r.formats,
                "stale": r.is_stale(unit),
            }
            for r in records
            if r.unit == unit.__name__ and r.formats
        ]
        rows.append((unit.__name__, unit.family, reasons[0] if all(reasons) else None, evidence))
    rows += [(name, "", error, []) for name, error in broken_plugins().items()]
    return [
        {"name": name, "family": family, "available": not why, "reason": why, "evidence": evidence}
        for name, family, why, evidence in rows
    ]
