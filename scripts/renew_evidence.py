"""Renews the records that need no GPU, then docs/support.md: make evidence [ONLY=GROUP]"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from moe_core.testing.records import SHIPPED, SHIPPED_STRATEGIES
from scripts.support_page import PAGE, support_page
from tests.gpu.compile_check import SHARED_KIB
from tests.kit.ours import CPU_UNITS
from tests.providers.conformance import RUNS
from tests.providers.transports import TRANSPORTS

CHECK = ["moe_core", "check", "--record", str(SHIPPED)]
CHECK_STRATEGY = ["moe_core", "check", "--record", str(SHIPPED_STRATEGIES), "--ranks", "4"]
COMPILE = ["tests.gpu.compile_check", "--record", "--jobs", "1", "--sm"]
# The arguments of `python -m` for each record. The longest are first, to keep every core busy.
GROUPS = {
    "compiled": {f"sm_{sm}": [*COMPILE, str(sm)] for sm in SHARED_KIB},
    "interpreted": {"TritonFusedMoE": [*CHECK, "TritonFusedMoE"]},
    "cpu": {unit: [*CHECK, "--ranks", "2", unit] for unit in CPU_UNITS},
    "providers": {name: ["tests.providers.conformance", name] for name in RUNS},
    "strategies": {
        **{name: [*CHECK_STRATEGY, name] for name in ("SHARED_MEMORY", "ALLTOALL", "ALLGATHER")},
        **{name: ["tests.providers.conformance", name] for name in TRANSPORTS},
    },
}


def renew(group: str, name: str) -> bool:
    interpret = "1" if group == "interpreted" else "0"
    started = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-m", *GROUPS[group][name]],
        env=os.environ | {"TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    outcome = f"FAILED\n{process.stdout}" if process.returncode else "renewed"
    print(f"{group} {name}, {time.monotonic() - started:.0f} s: {outcome}", flush=True)
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; all if left out")
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no group is named {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(renew, group, name) for group in groups for name in GROUPS[group]]
    PAGE.write_text(support_page())
    return 0 if all(job.result() for job in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
