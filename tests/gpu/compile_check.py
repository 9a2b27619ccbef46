"""Compile every reachable kernel configuration, with no GPU: python -m tests.gpu.compile_check

Each must fit its chip's shared memory and spill nothing, and prefill on SM90 must use wgmma.
A few awkward shapes that no model has are compiled too, for SM90; those may spill.
Triton's own binder specialises the arguments, so what is compiled is what a launch would build.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from moe_backends.triton_fused import TritonFusedMoE
from moe_core.testing.hashing import source_hashes
from moe_core.testing.records import SHIPPED, Record
from tests.gpu.hazards import Listing, disassemble
from tests.gpu.reachable import formats, launches

SHARED_KIB = {80: 163, 90: 227, 100: 227, 120: 99}  # the most that one block may ask for


@dataclass(frozen=True)
class Configuration:
    label: str
    sm: int
    source: ASTSource
    options: dict
    arguments: dict

    def compile(self):
        return triton.compile(self.source, GPUTarget("cuda", self.sm, 32), self.options)


def configurations(sm):
    backend, binders, found = make_backend(GPUTarget("cuda", sm, 32)), {}, {}
    for label, kernel, args, keywords in launches(sm):
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        bound, specialisation, options = binders[kernel](*args, **keywords)
        key = (kernel.__name__, tuple(specialisation), str(options))
        if key in found:
            continue
        options, *source = kernel._pack_args(backend, keywords, bound, specialisation, options)
        name = kernel.__name__
        if name == "project":
            name += f" {bound['ACTIVATION'] or 'last'}"
        found[key] = Configuration(
            f"sm_{sm} {name}: {label}", sm, ASTSource(kernel, *source), vars(options), bound
        )
    return list(found.values())


def resource_usage(compiled):
    """Registers, and bytes of stack. A kernel has a stack only if it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def hopper_faults(configuration, compiled):
    arguments, ptx = configuration.arguments, compiled.asm["ptx"]
    listing = Listing(disassemble(compiled.asm["cubin"]))
    tile, encoding = arguments["TILE"], arguments["ENCODING"]
    faults = dict.fromkeys(listing.hazards()[:1], True)
    if ": awkward" in configuration.label or arguments["rows"].dtype == torch.float32:
        return faults
    has_wgmma, is_prefill = "wgmma.mma" in ptx, "prefill" in configuration.label
    # FP8 sums that are scaled or moved to fp32 at each step have to wait for it.
    must_wait = encoding.codes == "fp8" and (encoding.is_grouped or tile.rows < 128)
    must_wait |= arguments["input_order"] is not None  # Triton does not prefetch such a gather
    may_be_strided = re.search("borrowed|transposed", configuration.label)
    is_plain = arguments["input_order"] is None and not may_be_strided
    return faults | {
        "has no wgmma": is_prefill and not has_wgmma,
        "has no TMA": tile.tma and is_plain and "cp.async.bulk.tensor" not in ptx,
        "waits for each step's product": (
            has_wgmma and not (must_wait or tile.synchronous) and not listing.overlaps()
        ),
        "waits for a load in each step": is_plain and has_unpipelined_load(compiled.asm["ttgir"]),
    }


def has_unpipelined_load(ttgir):
    """Whether the loop round the product loads a tensor straight into registers."""
    lines = ttgir.splitlines()
    product = next(i for i, line in enumerate(lines) if re.search(r"(tt\.|group_)dot ", line))
    start = next(i for i in range(product, 0, -1) if "scf.for" in lines[i])
    indent = re.match(" *", lines[start])[0]
    end = next(i for i in range(product, len(lines)) if lines[i].startswith(indent + "}"))
    step = (line for line in lines[start:end] if re.match(indent + "  %", line))
    return any("tt.load" in line and ": tensor<" in line for line in step)


def examine(configuration):
    """(a line for the report, what is wrong)."""
    try:
        compiled = configuration.compile()
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__
        return configuration.label, [f"does not compile: {str(error)[-500:]}"]
    (registers, stack), shared = resource_usage(compiled), compiled.metadata.shared
    faults = {
        "exceeds shared memory": shared > SHARED_KIB[configuration.sm] * 1024,
        f"spills {stack} bytes": stack > 0 and ": awkward" not in configuration.label,
        "exceeds tensor memory": (compiled.metadata.tmem_size or 0) > 512,
        "rounds to tf32": ".tf32" in compiled.asm["ptx"],
    }
    if configuration.sm == 90 and "ACTIVATION" in configuration.arguments:
        faults |= hopper_faults(configuration, compiled)
    line = f"{configuration.label}: {registers} registers, {shared / 1024:.0f} KiB"
    return line, [fault for fault, is_found in faults.items() if is_found]


def _examine_chosen(index):
    return examine(_chosen[index])


_chosen = []  # inherited by the workers: a kernel's source cannot be pickled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_KIB, default=list(SHARED_KIB))
    parser.add_argument("--match", default="", help="only labels that match this expression")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="list those that pass, too")
    parser.add_argument("--record", action="store_true", help="save the evidence if all pass")
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: interpreted kernels cannot be compiled")

    if arguments.record and arguments.match:
        parser.error("--record needs every configuration, so it takes no --match")
    started, failures, hashes = time.monotonic(), 0, source_hashes(TritonFusedMoE)
    reachable = [configuration for sm in arguments.sm for configuration in configurations(sm)]
    _chosen.extend(c for c in reachable if re.search(arguments.match, c.label))
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        results = pool.imap(_examine_chosen, range(len(_chosen)))
        for _ in _chosen:
            # A worker that dies in the compiler never answers.
            line, faults = results.next(timeout=600)
            failures += bool(faults)
            if faults or arguments.verbose:
                print("FAILED" if faults else "ok", line, *faults, sep="  ", flush=True)
    print(
        f"triton {triton.__version__}, sm {arguments.sm}: compiled {len(_chosen)} configurations "
        f"of {len(reachable)} reachable in {time.monotonic() - started:.0f} s; {failures} failed"
    )
    for sm in arguments.sm if arguments.record and not failures else ():
        Record(
            unit=TritonFusedMoE.__name__,
            label="compiled",
            architecture=f"sm_{sm}",
            formats=formats(sm),
            versions={"triton": triton.__version__},
            hashes=hashes,
        ).save(SHIPPED)
    return 1 if failures or not _chosen else 0


if __name__ == "__main__":
    sys.exit(main())
