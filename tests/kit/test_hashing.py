"""A unit's hash follows the source that it runs, and nothing else."""

import importlib
import shutil
import sys

import pytest

from moe_contracts.unit import UNIT_REGISTRY
from moe_core.resolution.resolve import find_units
from moe_core.testing import hashing
from moe_core.testing.hashing import source_hashes, unit_files

UNIT = """
from moe_contracts import MoEImplBase

class Hashed(MoEImplBase):
    def run_moe(self, ctx):
        from ..shared import direct
"""
USED = {
    "hashed/__init__.py": "",
    "hashed/unit/__init__.py": UNIT,
    "hashed/unit/csrc/kernel.cpp": "// kernel\n",
    "hashed/shared/__init__.py": "",
    "hashed/shared/direct.py": "import hashed.shared.indirect\n",
    "hashed/shared/indirect.py": "import json\n",
}
UNUSED = ("hashed/shared/other.py", "hashed/unit/_kernels.so", "hashed/unit/__pycache__/old.pyc")


@pytest.fixture
def install(monkeypatch):
    def install(folder, newline="\n"):
        for name, text in USED.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, newline=newline)
        forget_modules()
        monkeypatch.syspath_prepend(folder)
        UNIT_REGISTRY.remove(unit := importlib.import_module("hashed.unit").Hashed)
        return unit

    def forget_modules():
        for name in ("hashed", "hashed.unit"):
            sys.modules.pop(name, None)

    yield install
    forget_modules()


@pytest.mark.parametrize("name", [*USED, *UNUSED])
def test_the_hash_changes_with_what_the_unit_uses(install, tmp_path, name):
    unit = install(tmp_path)
    before = source_hashes(unit)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    after = source_hashes(unit)
    assert (after["unit"] != before["unit"], after["kit"]) == (name in USED, before["kit"])


def test_the_hash_is_the_same_in_another_folder_and_with_other_line_endings(install, tmp_path):
    assert source_hashes(install(tmp_path / "a")) == source_hashes(install(tmp_path / "b", "\r\n"))


def test_the_kit_s_hash_changes_with_a_check_and_not_with_a_record(tmp_path, monkeypatch):
    (unit,) = find_units("VanillaMoE")
    before = source_hashes(unit)
    shutil.copytree(hashing.__file__.removesuffix("hashing.py"), kit := tmp_path / "testing")
    monkeypatch.setattr(hashing, "__file__", str(kit / "hashing.py"))
    shutil.rmtree(kit / "recorded")
    assert source_hashes(unit) == before
    (kit / "checks" / "sizes.py").write_text("")
    assert source_hashes(unit)["kit"] != before["kit"]


def test_our_units_hashes_cover_their_kernels_shared_code_and_the_contracts():
    cpu, marlin = (set(unit_files(*find_units(name))) for name in ("CpuFusedMoE", "MarlinFusedMoE"))
    assert {"moe_backends/cpu/csrc/tile.h", "moe_contracts/activations.py"} <= cpu
    assert "moe_backends/shared/rearrange.py" in marlin
    assert not any(name.startswith("moe_backends/cpu/") for name in marlin)
