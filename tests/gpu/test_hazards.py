"""The check for races with wgmma finds planted ones, in listings and in compiled kernels."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from tests.gpu.hazards import Listing, UnknownCode, disassemble, hazards, overlaps  # noqa: E402

pytestmark = pytest.mark.kernels

# It reads R4 to R7, and sums into R24 to R31.
OPEN = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24"
WGMMA = f"{OPEN}, gsb0"
OTHER = "HGMMA.64x16x16.F32.BF16 R32, gdesc[UR8].tnspB, RZ, !UPT, gsb0"
WAIT_ALL, WAIT_OLDER = (f"WARPGROUP.DEPBAR.LE gsb0, {count:#x}" for count in (0, 1))
WRITE = "MOV R4, R0"


def listing(*lines):
    return Listing(
        "\n".join(
            line if line.endswith(":") else f"/*{16 * i:04x}*/ {line} ;"
            for i, line in enumerate((*lines, "EXIT"))
        )
    )


@pytest.mark.parametrize(
    ("instruction", "fault"),
    [
        ("PRMT R7, R0, 0x7610, R1", "overwrites an operand"),
        ("@!P0 LDS.128 R4, [R0+UR4]", "overwrites an operand"),
        ("SHFL.IDX PT, R5, R0, RZ, 0x1f", "overwrites an operand"),
        ("LOP3.LUT P0, R6, R0, 0x1, RZ, 0xc0, !PT", "overwrites an operand"),
        ("SYNCS.ARRIVE.TRANS64 R6, [UR4], R0", "overwrites an operand"),
        ("HGMMA.64x16x16.F32.BF16 R0, gdesc[UR8], R0", "overwrites an operand"),
        ("CS2R R30, SRZ", "uses an accumulator"),
        ("FMUL R0, -|R31|.reuse, R1", "uses an accumulator"),
        ("STS.128 [R0], R28", "uses an accumulator"),
        ("HGMMA.64x16x16.F32.BF16 R32, R24, gdesc[UR8], R32", "uses an accumulator"),
        ("HGMMA.64x8x16.F32.BF16 R24, gdesc[UR8], R24", "uses an accumulator"),
        ("IADD3 R8, R4, R7, RZ", None),
        ("LOP3.LUT P0, RZ, R4, 0x1, RZ, 0xc0, !PT", None),
        ("STS [R4], R5", None),
        ("UMOV UR4, UR24", None),
        ("FADD R32, R23, R3", None),
        (WGMMA, None),
    ],
)
def test_an_instruction_races_only_before_the_wait(instruction, fault):
    found = listing(WGMMA, instruction, WAIT_ALL).hazards()
    assert any(fault in line for line in found) if fault else not found
    assert not listing(WGMMA, WAIT_ALL, instruction, WAIT_ALL).hazards()


@pytest.mark.parametrize(
    ("lines", "races"),
    [
        ((WGMMA, WAIT_OLDER, WRITE), True),
        ((WGMMA, OTHER, WAIT_OLDER, WRITE), False),
        ((OPEN, OTHER, WAIT_OLDER, WRITE), True),  # one group
        ((OPEN, WAIT_ALL, WRITE), True),  # never committed
        ((WGMMA, f"@P0 {WAIT_ALL}", WRITE), True),
        ((WGMMA, f"@UP0 {OTHER}", WAIT_OLDER, WRITE), True),
        ((WGMMA, "@P0 BRA `(.L_0)", WAIT_ALL, ".L_0:", WRITE), True),
        ((WGMMA, "BRA.DIV UR4, `(.L_0)", WRITE, ".L_0:", WAIT_ALL), True),
        ((WGMMA, "BRA `(.L_0)", WRITE, ".L_0:", WAIT_ALL), False),
        ((WGMMA, "@P0 EXIT", WRITE), True),
        ((WGMMA, "EXIT", WRITE), False),
        ((".L_0:", WRITE, WGMMA, WAIT_OLDER, "@P0 BRA `(.L_0)", WAIT_ALL), True),
        ((".L_0:", WRITE, WGMMA, WAIT_ALL, "@P0 BRA `(.L_0)"), False),
        ((WGMMA, "CALL.REL.NOINC `($f)", WAIT_ALL, "EXIT", "$f:", WRITE), True),
        (("CALL.REL.NOINC `($f)", WRITE, "EXIT", "$f:", WGMMA, "RET.REL.NODEC R2 `(k)"), True),
    ],
)
def test_every_path_is_followed(lines, races):
    assert bool(listing(*lines).hazards()) == races


@pytest.mark.parametrize(
    "instruction",
    [
        "NEWOP R0, R1",
        "BRX R0 -0x10",
        "BRA `(.L_missing)",
        "CALL.ABS.NOINC R0",
        "WARPGROUP.DEPBAR.LE gsb1, 0x0",
        "HGMMA.SP.64x16x32.F32.BF16 R32, gdesc[UR8], R32, R0, 0x0",
        "HGMMA.64x16x16.F32.BF16 R32, R10, gdesc[UR8], R32",
        "{ MOV R4, R0 }",
    ],
)
def test_what_is_not_understood_raises(instruction):
    with pytest.raises(UnknownCode):
        listing(WGMMA, instruction, WAIT_ALL).hazards()


def test_an_empty_listing_raises():
    with pytest.raises(UnknownCode):
        Listing("")


def test_overlap_needs_a_wgmma_in_flight_at_the_end_of_its_loop():
    loop = "@P0 BRA `(.L_0)"
    assert listing(".L_0:", WGMMA, WAIT_OLDER, loop, WAIT_ALL).overlaps()
    assert not listing(".L_0:", WGMMA, OTHER, WAIT_ALL, loop).overlaps()
    assert not listing(WGMMA, ".L_0:", "NOP", loop, WAIT_ALL).overlaps()


# Compiled in a process of its own, since this one may interpret. An int8 operand is upcast in
# registers, and a bf16 one stays in shared memory.
COMPILE = """
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def product(a, b, out, steps):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        left = tl.load(a + step * 4096 + tile).to(tl.bfloat16)
        total = tl.dot(left, tl.load(b + step * 4096 + tile), total)
    tl.store(out + tile, total)

for dtype in ("bf16", "i8"):
    signature = {"a": f"*{dtype}", "b": "*bf16", "out": "*fp32", "steps": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    source = triton.compiler.ASTSource(product, signature, attrs=aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"ptx_version": 87})
    Path(sys.argv[1], f"{dtype}.cubin").write_bytes(kernel.asm["cubin"])
    Path(sys.argv[1], f"{dtype}.ptx").write_text(kernel.asm["ptx"])
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    (folder / "product.py").write_text(COMPILE)
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, folder / "product.py", folder], env=environment, check=True)
    return folder


def test_a_compiled_kernel_is_clean_until_a_wait_is_removed(compiled):
    cubin = (compiled / "bf16.cubin").read_bytes()
    assert hazards(cubin) == []
    assert overlaps(cubin)
    text = disassemble(cubin)
    found = Listing(text.replace(WAIT_ALL, "NOP")).hazards()
    assert found and all("uses an accumulator" in line for line in found)
    assert not Listing(text.replace(WAIT_OLDER, WAIT_ALL)).overlaps()


def test_an_old_ptxas_reuses_the_registers_of_an_operand(compiled):
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    version = subprocess.run([ptxas, "--version"], capture_output=True, text=True).stdout
    if tuple(map(int, re.search(r"release (\d+)\.(\d+)", version).groups())) >= (13, 3):
        pytest.skip("this triton bundles no ptxas from before 13.3")
    cubin = compiled / "old.cubin"
    subprocess.run([ptxas, "--gpu-name=sm_90a", compiled / "i8.ptx", "-o", cubin], check=True)
    found = hazards(cubin.read_bytes())
    assert found and all("overwrites an operand" in line for line in found)
    assert not Listing(
        re.sub(r"gsb0, 0x\w+", "gsb0, 0x0", disassemble(cubin.read_bytes()))
    ).hazards()
