"""Writes docs/support.md, from the shipped records and from what each unit would accept.

Neither depends on the machine that runs this.
"""

from collections.abc import Sequence
from pathlib import Path

from moe_contracts import MoEImplBase
from moe_core.resolution import all_units
from moe_core.resolution.discovery import all_strategies
from moe_core.resolution.strategy import Strategy
from moe_core.testing.catalog import FORMATS, base_name
from moe_core.testing.records import SHIPPED_STRATEGIES, Record, shipped_records, subject_for
from moe_core.testing.report import Label

Unit = type[MoEImplBase]
PAGE = Path(__file__).parents[1] / "docs" / "support.md"

_ARCHITECTURES = ("cpu", "sm_80", "sm_90", "sm_100", "sm_120")
_COLUMNS = tuple(dict.fromkeys(map(base_name, FORMATS)))
_INTRODUCTION = """\
# Support

What is known about each unit, by architecture and weight format. This page is generated from the
results in `moe_core/testing/recorded/`; [conformance.md](conformance.md) says how to renew them.

| Cell | Meaning |
|---|---|
| ran | It passed all of `moe-core check` on that hardware; "(small)" with `--size small`. |
| interpreted | It passed under Triton's interpreter, on CPU tensors. |
| compiled | Its kernels compile for that architecture. They have not run there. |
| interface checked | It passed against a CPU test double. The provider's kernel has not run. |
| source read | It was written from its provider's source. Nothing has run. |
| stale | There is a record, but not for the present source of the unit and the kit. |
| unchecked | It accepts the format, and there is no evidence. |
| - | It refuses the format. |

A cell that starts with a name such as `+fp8:` is about activations quantized to that format.
"""


def accepted_formats(unit: Unit, architecture: str, label: Label = "ran") -> list[str]:
    accepted = subject_for(unit, architecture, label).accepted
    return list(dict.fromkeys(case.format_label for case in accepted))


def render(units: Sequence[Unit], records: Sequence[Record]) -> str:
    """`records` has each unit's strongest first."""
    support, sources = [], []
    for unit in units:
        own = [record for record in records if record.unit == unit.__name__]
        for architecture in dict.fromkeys([*_ARCHITECTURES, *(r.architecture for r in own)]):
            if known := _known(unit, architecture, own):
                support.append([unit.__name__, architecture, *(_cell(c, known) for c in _COLUMNS)])
        sources += [_record_row(unit, record) for record in own]
    return "\n".join(
        [
            _INTRODUCTION,
            *_table(("Unit", "On", *_COLUMNS), support),
            "\n## Records\n",
            *_table(("Unit", "On", "Evidence", "Passed", "Versions"), sources),
        ]
    )


def render_strategies(strategies: Sequence[Strategy], records: Sequence[Record]) -> str:
    rows = []
    for strategy in strategies:
        chosen = "by name" if strategy.auto_priority is None else "by AUTO"
        declared = [strategy.name, ", ".join(sorted(strategy.device_types or ["any"])), chosen]
        own = [_record_row(strategy, r)[1:] for r in records if r.unit == strategy.__name__]
        rows += [[*declared, *known] for known in own or [["", "unchecked", "", ""]]]
    header = ("Strategy", "Devices", "Chosen", "On", "Evidence", "Passed", "Versions")
    return "\n".join(["\n## Communication strategies\n", *_table(header, rows)])


def _known(unit: Unit, architecture: str, records: Sequence[Record]) -> dict[str, str]:
    """The best that can be said of each format. Any current record beats a stale one."""
    current: dict[str, str] = {}
    stale: dict[str, str] = {}
    for record in (record for record in records if record.architecture == architecture):
        if record.is_stale(unit):
            accepted = set(record.formats) & set(accepted_formats(unit, architecture, record.label))
            stale = dict.fromkeys(accepted, "stale") | stale
        else:
            is_brief = record.label == "ran" and record.size == "small"
            label = "ran (small)" if is_brief else record.label
            current = dict.fromkeys(record.formats, label) | current
    return dict.fromkeys(accepted_formats(unit, architecture), "unchecked") | stale | current


def _record_row(unit: Unit | Strategy, record: Record) -> list[str]:
    claim = f"stale ({record.claim})" if record.is_stale(unit) else record.claim
    versions = (f"{name} {version}".strip() for name, version in record.versions.items())
    return [record.unit, record.architecture, claim, _extent(record), ", ".join(versions)]


def _cell(column: str, known: dict[str, str]) -> str:
    parts = [
        f"{name.removeprefix(column)}: {label}".removeprefix(": ")
        for name, label in sorted(known.items())
        if base_name(name) == column
    ]
    return "<br>".join(parts) or "-"


def _extent(record: Record) -> str:
    if not record.passed or record.label == "source read":
        return ""
    ranks = f", on up to {record.ranks} ranks" if record.ranks > 1 else ""
    size = f", at size {record.size}" if record.size else ""
    return f"{sum(record.passed.values())} cases of {len(record.passed)} checks{size}{ranks}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def our_units() -> list[Unit]:
    ours = [unit for unit in all_units() if unit.__module__.startswith("moe_backends.")]
    return sorted(ours, key=lambda unit: unit.__name__)


def our_strategies() -> list[Strategy]:
    ours = [one for one in all_strategies() if one.__module__.startswith("moe_core.")]
    return sorted(ours, key=lambda strategy: strategy.name)


def support_page() -> str:
    units = render(our_units(), shipped_records())
    return f"{units}\n{render_strategies(our_strategies(), shipped_records(SHIPPED_STRATEGIES))}\n"


if __name__ == "__main__":
    PAGE.write_text(support_page())
