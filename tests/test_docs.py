"""Every Python example in the docs and in docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import os
import re
import sys
import types
from pathlib import Path

import pytest

from moe_contracts.unit import UNIT_REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
BLOCK = re.compile(r"(?:<!-- (granite|llama_cpp) -->\n)?```python\n(.*?)```", re.DOTALL)


def example_pages():
    for page in PAGES:
        blocks, name = BLOCK.findall(page.read_text()), str(page.relative_to(ROOT))
        if offline := [code for needs_model, code in blocks if not needs_model]:
            yield pytest.param(offline, id=name)
        if marks := [getattr(pytest.mark, needs) for needs in dict(blocks) if needs]:
            yield pytest.param([code for _, code in blocks], id=f"{name}-all", marks=marks)


@pytest.mark.parametrize("blocks", list(example_pages()))
def test_examples_run(blocks, tmp_path, monkeypatch):
    page = types.ModuleType("docs_page")
    for model in Path(os.environ.get("LLAMA_CPP", "build/llama")).resolve().glob("*.gguf"):
        (tmp_path / model.name).symlink_to(model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, page.__name__, page)
    try:
        for code in blocks:
            exec(code, page.__dict__)
    finally:
        for unit in UNIT_REGISTRY.ranked(include_abstract=True):
            if unit.__module__ == page.__name__:
                UNIT_REGISTRY.remove(unit)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def modules_with_examples():
    for package in ("moe_core", "backends/moe_backends", "contracts/moe_contracts"):
        for path in sorted((ROOT / package).rglob("*.py")):
            if ">>> " in path.read_text():
                parts = path.relative_to((ROOT / package).parent).with_suffix("").parts
                yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(name))
    assert results.attempted and not results.failed
