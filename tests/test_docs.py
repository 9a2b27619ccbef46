"""Every Python example in the docs and in docstrings runs, and every link leads somewhere."""

import doctest
import importlib
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

from moe_contracts.unit import UNIT_REGISTRY
from moe_core.comm.base import STRATEGY_REGISTRY
from tests.serving.servers import running

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
BLOCK = re.compile(
    r"(?:<!-- (granite|llama_cpp|server|torchrun) -->\n)?```python\n(.*?)```", re.DOTALL
)


def example_pages():
    for page in PAGES:
        blocks, name = BLOCK.findall(page.read_text()), str(page.relative_to(ROOT))
        blocks = [block for block in blocks if block[0] not in ("server", "torchrun")]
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
        for registry in (UNIT_REGISTRY, STRATEGY_REGISTRY):
            for kind in registry.ranked(include_abstract=True):
                if kind.__module__ == page.__name__:
                    registry.remove(kind)


def how_to(name):
    text = (ROOT / "docs/how-to" / name).read_text()
    return text, [code for _, code in BLOCK.findall(text)]


def python_m(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.slow
def test_the_example_for_two_ranks_runs(tmp_path):
    (tmp_path / "two.py").write_text(how_to("use-many-ranks.md")[1][0])
    loopback = (
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    )
    python_m(tmp_path, "torch.distributed.run", *loopback, "--nproc-per-node", "2", "two.py")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MyMoE", "MyStrategy"])
def test_the_example_unit_and_strategy_conform(name, tmp_path):
    classes = [code for code in how_to("write-a-backend.md")[1] if "\nclass " in code]
    (tmp_path / "my_moe.py").write_text("\n".join(classes))
    python_m(tmp_path, "moe_core", "check", f"my_moe:{name}")


@pytest.mark.granite
def test_the_example_server_answers_the_example_client():
    text, (client,) = how_to("serve.md")
    _, *arguments = shlex.split(re.search(r"```sh\n(.*?)```", text, re.S)[1].replace("\\\n", ""))
    with running(arguments[1], [sys.executable, "-m", "moe_core", *arguments]) as server:
        exec(client.replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), {})


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (file, anchor)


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
