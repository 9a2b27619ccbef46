"""Rules about the source that no linter has, and that the guide leads where it says."""

import ast
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from moe_contracts import MoERunContext
from moe_core.comm import TokenBatch
from moe_core.runtime.batch import Batch
from moe_core.runtime.pipeline import Pipeline

ROOT = Path(__file__).parents[1]
# Subclass hooks and methods of torch and of Python, which our classes also define or call.
OTHERS = {
    "_apply",
    "_buffers",
    "_modules",
    "_parameters",
    "_get_quant_method",
    "_save_to_state_dict",
    "_fields",
    "_timeout",
}


def sources():
    """(package, text) of each module. Each folder of moe_core, and each unit, is a package."""
    for root in ("moe_core", "backends/moe_backends", "contracts"):
        for path in sorted((ROOT / root).rglob("*.py")):
            yield f"{root}/{path.relative_to(ROOT / root).parts[0]}", path.read_text()


def trespasses(modules):
    """Uses of an underscored name that only other packages define."""
    defined, used = defaultdict(set), set()
    for package, text in modules:
        for node in ast.walk(ast.parse(text)):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(arg=name):
                    defined[name].add(package)
                case ast.Name(id=name, ctx=ast.Store()):
                    defined[name].add(package)
                case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                    defined[name].add(package)
                case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=str(name)):
                    used.add((package, name))
    return sorted(
        f"{package} uses {name} of {', '.join(sorted(defined[name]))}"
        for package, name in used
        if re.match("_[A-Za-z]", name) and name not in OTHERS
        if defined[name] and package not in defined[name]
    )


def test_no_package_reaches_anothers_underscored_members():
    assert trespasses(sources()) == []


def test_such_a_reach_would_be_noticed():
    modules = [("a", "class A:\n def f(self): self._x = 1"), ("b", "def g(a): return a._x")]
    assert trespasses(modules) == ["b uses _x of a"]


def test_the_guide_names_files_and_stages_that_exist():
    guide = (ROOT / "MOE_DEVELOPER_GUIDE.md").read_text().partition("## Add a unit")[0]
    files = re.findall(r"[\w/]+/\w+\.py", guide)
    roots = ROOT / "moe_core", ROOT / "contracts"
    assert files and [f for f in files if not any((root / f).exists() for root in roots)] == []
    stages = re.findall(r"`(_\w+)`", guide)
    assert stages and [name for name in stages if not hasattr(Pipeline, name)] == []


def test_whatever_a_unit_gets_for_each_token_travels_with_the_token():
    sent, computed = ({field.name for field in fields(r)} for r in (TokenBatch, MoERunContext))
    assert computed - sent == {"output_dtype"}
    assert sent <= set(Batch._fields)
