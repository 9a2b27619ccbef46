"""What users may rely on, against a snapshot. Lines may be added to it, and never taken away.

After adding a name or a flag: python -m tests.test_public_surface > tests/stored/public_surface.txt
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import typer

from moe_core.cli import build_app

MODULES = [
    "moe_contracts",
    "moe_core",
    "moe_core.bench",
    "moe_core.checkpoint",
    "moe_core.comm",
    "moe_core.eplb",
    "moe_core.hf",
    "moe_core.routing",
    "moe_core.testing",
    "moe_core.testing.suite",
]
SNAPSHOT = Path(__file__).parent / "stored/public_surface.txt"


def arguments(path, function):
    """A line for each argument, so that a new one is an added line."""
    yield f"{path}()"
    parameters = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    for position, p in enumerate(parameters):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {position}"
        default = p.default.__name__ if inspect.isfunction(p.default) else repr(p.default)
        if isinstance(p.default, Path):  # it depends on where the package lies
            default = p.default.name
        yield f"{path}({p.name}): {place}, " + ("required" if p.default is p.empty else default)


def members(path, cls):
    yield path
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value}" for member in cls)
        return
    ours = [base for base in cls.__mro__ if base.__module__.startswith("moe_")]
    if any("__init__" in vars(base) for base in ours):
        yield from arguments(path, cls.__init__)
    # What it inherits from another exported class is listed there.
    own = [base for base in ours if base is cls or base not in exported().values()]
    fields = (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    for name in sorted({name for base in own for name in vars(base) if name[0] != "_"} - fields):
        member = getattr(cls, name, None)
        yield from (
            arguments(f"{path}.{name}", member) if inspect.isroutine(member) else [f"{path}.{name}"]
        )


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in sorted(m.__all__)}


def flags(path, command):
    for parameter in command.params:
        yield f"{path} {' '.join(parameter.opts + parameter.secondary_opts)}"
    for name, child in sorted(getattr(command, "commands", {}).items()):
        yield from flags(f"{path} {name}", child)


def surface():
    seen = {}
    for path, value in exported().items():
        if seen.setdefault(id(value), path) != path:
            yield f"{path} is {seen[id(value)]}"
        elif inspect.isclass(value):
            yield from members(path, value)
        else:
            yield from arguments(path, value) if inspect.isfunction(value) else [path]
    yield from flags("moe-core", typer.main.get_command(build_app()))


def test_the_public_surface_is_the_recorded_one():
    recorded, present = set(SNAPSHOT.read_text().splitlines()), set(surface())
    assert sorted(recorded - present) == [], "programs written against these would break"
    assert sorted(present - recorded) == [], "these would have to be kept for ever"


if __name__ == "__main__":
    print("\n".join(surface()))
