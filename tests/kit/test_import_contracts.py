"""Each contract of import-linter refuses an import that is planted against it."""

import configparser
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("moe_core", "moe_core_vllm", "backends/moe_backends", "contracts/moe_contracts")
CONFIG = configparser.ConfigParser()
CONFIG.read(ROOT / ".importlinter")
CONTRACTS = {
    section.rpartition(":")[2]: CONFIG[section]["name"]
    for section in CONFIG
    if ":contract:" in section
}
# For each contract: a package, and what a new module in it imports.
PLANTED = {
    "packages": ("moe_contracts", "moe_core.config"),
    "core": ("moe_core.routing", "moe_core.layer"),
    "cycles": ("moe_core.store", "moe_core.store.packed"),
    "discovery": ("moe_core.layer", "moe_backends.vanilla"),
    "units": ("moe_backends.marlin", "moe_backends.vanilla"),
    "transformers": ("moe_core.checkpoint", "transformers"),
    "triton": ("moe_core.layer", "triton"),
    "flashinfer": ("moe_backends.vanilla", "flashinfer"),
    "deep_ep": ("moe_core.layer", "deep_ep"),
    "deep_gemm": ("moe_backends.shared", "deep_gemm"),
    "vllm": ("moe_core.hf", "vllm"),
    "tensorrt_llm": ("moe_core.config", "tensorrt_llm"),
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """What the linter says about a copy of the tree with every import planted, by contract."""
    copy = tmp_path_factory.mktemp("tree")
    for package in PACKAGES:
        ignored = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / package, copy / Path(package).name, ignore=ignored)
    shutil.copy(ROOT / ".importlinter", copy)
    for contract, (package, imported) in PLANTED.items():
        copy.joinpath(*package.split("."), f"planted_{contract}.py").write_text(
            f"import {imported}\n"
        )
    with copy.joinpath("moe_core", "store", "packed.py").open("a") as file:
        file.write("import moe_core.store.planted_cycles\n")
    # Without site (-S), an editable install cannot redirect the packages to the checkout.
    command = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports())"
    result = subprocess.run(
        [sys.executable, "-S", "-c", command],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(copy), *sys.path]), "COLUMNS": "300"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Broken contracts" in result.stdout, result.stdout + result.stderr
    _, *sections = re.split(r"^(.+)\n-{4,}\n", result.stdout, flags=re.MULTILINE)
    return dict(zip(sections[::2], sections[1::2], strict=True))


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_planted_import_is_refused(complaints, contract):
    assert contract in PLANTED, "plant an import against this new contract"
    package, imported = PLANTED[contract]
    complaint = complaints[CONTRACTS[contract]]
    if contract == "cycles":  # it names one import of the cycle, relative to the package
        assert f"No cycles are allowed in {package}" in complaint and ".planted_cycles" in complaint
    else:
        assert f"{package}.planted_{contract} -> {imported}" in complaint
