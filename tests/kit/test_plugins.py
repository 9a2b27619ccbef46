"""Units from other packages. Discovery happens once in a process, so each story has its own."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from moe_core import create_moe
from moe_core.routing import RenormalizeMoeRoutingMethod

EXAMPLE = Path(__file__).parents[2] / "examples" / "outside_backend"
SOURCE = (EXAMPLE / "stacked_moe.py").read_text()

STORY = """
import json, sys
from moe_core import ModelConfig, create_moe
from moe_core.cli import main
from moe_core.routing import RenormalizeMoeRoutingMethod

def choose(name, hidden_size=16):
    config = ModelConfig(moe_backend=name)
    try:
        layer = create_moe(RenormalizeMoeRoutingMethod(2), 4, hidden_size, 16, model_config=config)
    except ValueError as error:
        return str(error)
    return layer.resolution.to_dict()

names = ["AUTO", "stacked", "crashing", "exiting", "Twin", "unknown"]
print(json.dumps({name: choose(name) for name in names} | {"AUTO at 24": choose("AUTO", 24)}))
sys.argv = ["moe-core", "backends", "--json"]
main()
"""


def python(folder, *arguments):
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, name, source):
    (folder / f"{name}_moe.py").write_text(source)
    (info := folder / f"{name}_moe-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}_moe\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[moe_core.backends]\n{name} = {name}_moe\n")


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """What each name chooses, and what `backends` lists, with these plug-ins installed."""
    folder = tmp_path_factory.mktemp("plugins")
    install(folder, "stacked", SOURCE)
    install(folder, "crashing", "raise OSError('libmine.so: cannot open [shared] object')")
    install(folder, "exiting", "raise SystemExit('no licence')")
    for name in ("first", "second"):
        install(folder, name, SOURCE.replace("StackedMoE", "Twin").replace("STACKED", name))
    eager = SOURCE.replace("StackedMoE", "Eager").replace("hidden_size % 8", "hidden_size % 24")
    install(folder, "eager", eager.replace('family = "STACKED"', "auto_priority = 10_000"))
    # Each of these would be AUTO's first choice, were it whole.
    keen = SOURCE.replace('family = "STACKED"', "auto_priority = 20_000; providers = ()")
    install(folder, "unfinished", keen.replace("StackedMoE", "Half") + "import its_kernels")
    for name, providers in {
        "commaless": "(mc.MoEProvider(module='torch', install=''))",
        "rangeless": "(mc.MoEProvider(module='torch', versions='2.9', install=''),)",
        "dependent": "(mc.MoEProvider(module='crashing_moe.ops', install=''),)",
        "outdated": "(mc.MoEProvider(module='torch', versions='<1', install=''),)",
    }.items():
        source = keen.replace("providers = ()", f"providers = {providers}")
        install(folder, name, source.replace("StackedMoE", name))
    choices, _, listing = python(folder, "-c", STORY).partition("\n")
    return json.loads(choices), {row["name"]: row for row in json.loads(listing)}


def test_a_plugin_is_found_and_chosen_by_name(story):
    choices, listing = story
    assert choices["stacked"]["winner"] == "StackedMoE"
    assert (listing["StackedMoE"]["available"], listing["StackedMoE"]["evidence"]) == (True, [])


def test_a_plugin_changes_auto_only_if_it_asks(story):
    choices, _ = story
    without_plugins = create_moe(RenormalizeMoeRoutingMethod(2), 4, 16, 16).resolution.winner
    assert choices["AUTO"]["winner"] == without_plugins
    reasons = {refusal["name"]: refusal["reason"] for refusal in choices["AUTO"]["rejected"]}
    assert reasons["StackedMoE"] == "by_name_only"
    assert choices["AUTO at 24"]["winner"] == "Eager"


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("crashing", "OSError: libmine.so: cannot open [shared]"),
        ("exiting", "SystemExit: no licence"),
    ],
)
def test_a_broken_plugin_is_a_refusal_with_its_error(story, name, error):
    choices, listing = story
    (refusal,) = (refusal for refusal in choices["AUTO"]["rejected"] if refusal["name"] == name)
    assert refusal["reason"] == "plugin_broken"
    assert not listing[name]["available"]
    for text in (refusal["detail"], choices[name], choices["unknown"], listing[name]["reason"]):
        assert error in text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("unfinished", "No module named 'its_kernels'"),
        ("commaless", "providers must be a tuple"),
        ("rangeless", "Invalid specifier: '2.9'"),
        ("dependent", "crashing_moe.ops is not installed"),
        ("outdated", "it needs torch<1, not 2."),
    ],
)
def test_a_faulty_plugin_is_refused_however_keen(story, name, cause):
    choices, listing = story
    assert cause in {r["name"]: r["detail"] for r in choices["AUTO"]["rejected"]}[name]
    assert "Half" not in listing


def test_two_units_with_one_name_are_an_error_that_names_both(story):
    assert "first_moe.Twin" in story[0]["Twin"]
    assert "second_moe.Twin" in story[0]["Twin"]


def test_the_example_is_short_and_imports_only_the_contracts_and_torch():
    assert len(SOURCE.splitlines()) < 80
    imported = set()
    for node in ast.walk(ast.parse(SOURCE)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            imported |= {name.partition(".")[0] for name in names}
    assert imported - sys.stdlib_module_names == {"moe_contracts", "torch"}


@pytest.mark.slow
def test_the_example_installs_passes_on_two_ranks_and_is_benchmarked_against_ours(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    python(site, "-m", "pip", "install", "--no-deps", "--target", site, source)

    (report,) = json.loads(
        python(site, "-m", "moe_core", "check", "stacked", "--ranks", "2", "--json")
    )
    assert (report["unit"], report["passed"], report["evidence"]["ranks"]) == (
        "StackedMoE",
        True,
        2,
    )

    suite = python(site, "-m", "pytest", source, "-k", "packing or capture")
    assert "1 passed, 1 skipped" in suite

    flags = "--backends CPU,StackedMoE --peers none --tokens 4 --layer-indices 0 --run-times 3"
    bench = python(site, "-m", "moe_core", "bench", "E=8,K=2,H=64,I=32", *flags.split(), "--json")
    ours, theirs = json.loads(bench)["rows"]
    assert (ours["candidate"], theirs["candidate"]) == ("CpuFusedMoE", "StackedMoE")
    assert theirs["ms"] > 0
    assert theirs["error"] < 0.01
