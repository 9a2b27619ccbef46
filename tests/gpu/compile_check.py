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
from tests.gpu.reachable import formats, launches

SHARED_KIB = {80: 163, 90: 227, 100: 227, 120: 99}  # the most that one block may ask for


@dataclass(frozen=True)
class Configuration:
    label: str
    sm: int
    source: ASTSource
    options: dict
    needs_wgmma: bool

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
        name, needs_wgmma = kernel.__name__, False
        if name == "project":
            name += f" {keywords['ACTIVATION'] or 'last'}"
            is_fp32 = bound["rows"].dtype == torch.float32
            needs_wgmma = sm == 90 and label.endswith("prefill") and not is_fp32
        found[key] = Configuration(
            f"sm_{sm} {name}: {label}", sm, ASTSource(kernel, *source), vars(options), needs_wgmma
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
        "has no wgmma": configuration.needs_wgmma and "wgmma.mma" not in compiled.asm["ptx"],
        "rounds to tf32": ".tf32" in compiled.asm["ptx"],
    }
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
