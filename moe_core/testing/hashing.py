"""Hashes of source files. Where they are installed and which Python reads them do not matter."""

import ast
import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

_SUFFIXES = {".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".txt"}  # CMakeLists.txt


def source_hashes(unit: type) -> dict[str, str]:
    folder = Path(__file__).parent
    kit = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.py")}
    return {"unit": _digest(unit_files(unit)), "kit": _digest(kit)}


def unit_files(unit: type) -> dict[str, Path]:
    """The unit's package, its base classes' modules, and what those import, however indirectly.

    Imports are followed within the top-level packages of these classes, except torch. Of
    `moe_core`, only the strategies' package counts.
    """
    roots: dict[str, Path] = {}  # where each top-level package is imported from
    pending: list[tuple[Path, Path]] = []
    for cls in unit.__mro__:
        top, *inner = cls.__module__.split(".")
        if top != "torch" and top not in sys.stdlib_module_names:
            file = Path(inspect.getfile(cls))
            root = roots[top] = file.parents[len(inner) + (file.stem == "__init__")]
            is_own_package = cls is unit and file.parent != root
            pending += [(root, f) for f in (file.parent.rglob("*") if is_own_package else [file])]

    found: dict[str, Path] = {}
    while pending:
        root, file = pending.pop()
        path = file.relative_to(root)
        if path.as_posix() in found or file.suffix not in _SUFFIXES or not file.is_file():
            continue
        if path.parts[0] == "moe_core" and path.parts[1] != "comm":
            continue
        found[path.as_posix()] = file
        if file.suffix == ".py":
            for module in _imports(file.read_bytes(), ".".join(path.parent.parts)):
                if base := roots.get(module.partition("/")[0]):
                    pending += [(base, base / f"{module}{end}") for end in (".py", "/__init__.py")]
    return found


@functools.cache
def _imports(source: bytes, package: str) -> frozenset[str]:
    """Paths such as "a/b" that may be modules, parent packages included. Lazy imports count."""

    def names() -> Iterator[str]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)

    paths = (itertools.accumulate(name.split("."), "{}/{}".format) for name in names())
    return frozenset(itertools.chain(*paths))


def _digest(files: dict[str, Path]) -> str:
    digest = hashlib.sha256()
    for name, file in sorted(files.items()):
        content = file.read_bytes().replace(b"\r\n", b"\n")  # git may convert line endings
        digest.update(f"{name} {len(content)}\n".encode() + content)
    return digest.hexdigest()[:16]
