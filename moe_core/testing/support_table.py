"""Writes docs/support.md, from the shipped evidence and from what each unit would accept.

Neither depends on the machine that runs this.
"""

from collections.abc import Iterator, Sequence

import torch

from moe_contracts import MoEEnvironment, MoEImplBase
from moe_core.resolution import all_units

from .catalog import FORMATS, base_name
from .evidence import Evidence, shipped_evidence
from .subject import Subject

_ARCHITECTURES = ("cpu", "sm_80", "sm_90", "sm_100", "sm_120")
_COLUMNS = tuple(dict.fromkeys(map(base_name, FORMATS)))
_INTRODUCTION = """\
# Support

What is known about each unit, by architecture and weight format. This page is generated from the
results in `moe_core/testing/recorded/`; [conformance.md](conformance.md) says how to renew them.

| Cell | Meaning |
|---|---|
| ran | It passed `moe-core check` on that hardware. |
| interpreted | It passed under Triton's interpreter, on CPU tensors. |
| compiled | Its kernels compile for that architecture. They have not run there. |
| interface checked | It passed against a CPU test double. The provider's kernel has not run. |
| source read | It was written from its provider's source. Nothing has run. |
| unchecked | It accepts the format, and there is no evidence. |
| - | It refuses the format. |

A cell that starts with a name such as `+fp8:` is about activations quantized to that format.
"""


def accepted_formats(unit: type[MoEImplBase], environment: MoEEnvironment) -> list[str]:
    subject = Subject(unit=unit, device=torch.device("meta"), environment=environment)
    return list(dict.fromkeys(case.format_label for case in subject.accepted))


def render(units: Sequence[type[MoEImplBase]], records: Sequence[Evidence]) -> str:
    """`records` has each unit's strongest first."""
    support = [row for unit in units for row in _support_rows(unit, records)]
    sources = [
        (
            record.unit,
            record.architecture,
            record.claim,
            _extent(record),
            ", ".join(f"{name} {version}".strip() for name, version in record.versions.items()),
        )
        for record in records
    ]
    return "\n".join(
        [
            _INTRODUCTION,
            *_table(("Unit", "On", *_COLUMNS), support),
            "\n## Records\n",
            *_table(("Unit", "On", "Evidence", "Passed", "Versions"), sources),
        ]
    )


def _support_rows(unit: type[MoEImplBase], records: Sequence[Evidence]) -> Iterator[list[str]]:
    own = [record for record in records if record.unit == unit.__name__]
    for architecture in dict.fromkeys([*_ARCHITECTURES, *(r.architecture for r in own)]):
        known: dict[str, str] = {}
        for record in (record for record in own if record.architecture == architecture):
            known = dict.fromkeys(record.formats, record.label) | known
        for name in accepted_formats(unit, environment_of(architecture)):
            known.setdefault(name, "unchecked")
        if known:
            yield [unit.__name__, architecture, *(_cell(column, known) for column in _COLUMNS)]


def environment_of(architecture: str) -> MoEEnvironment:
    if architecture.startswith("sm_"):
        return MoEEnvironment(device_type="cuda", sm=int(architecture.removeprefix("sm_")))
    return MoEEnvironment(device_type=architecture)


def _cell(column: str, known: dict[str, str]) -> str:
    parts = [
        f"{name.removeprefix(column)}: {label}".removeprefix(": ")
        for name, label in sorted(known.items())
        if base_name(name) == column
    ]
    return "<br>".join(parts) or "-"


def _extent(record: Evidence) -> str:
    if not record.passed:
        return ""
    ranks = f", on up to {record.ranks} ranks" if record.ranks > 1 else ""
    return f"{sum(record.passed.values())} cases of {len(record.passed)} checks{ranks}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def support_page() -> str:
    ours = [unit for unit in all_units() if unit.__module__.startswith("moe_backends.")]
    return render(sorted(ours, key=lambda unit: unit.__name__), shipped_evidence()) + "\n"


if __name__ == "__main__":
    print(support_page(), end="")
