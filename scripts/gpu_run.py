"""Everything that needs a GPU, from a plain checkout: python scripts/gpu_run.py

It has three stages, each made to fit a command of nine minutes on a cold Triton cache. Without
--only, the first two share the time. See docs/gpu-run.md.
"""

import argparse
import os
import signal
import sys
import time
import types
from pathlib import Path

STARTED = time.monotonic()  # importing torch counts too
ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("", "backends", "contracts", "scripts")]
# A folder with no __init__.py would lose to any installed package named tests.
sys.modules.setdefault("tests", types.ModuleType("tests")).__path__ = [str(ROOT / "tests")]

import torch  # noqa: E402
from gpu_jobs.benchmarks import run_benchmarks  # noqa: E402
from gpu_jobs.checks import run_checks  # noqa: E402
from gpu_jobs.pool import count_cores  # noqa: E402
from gpu_jobs.results import Run  # noqa: E402
from gpu_jobs.stress import run_stress  # noqa: E402

from moe_core.config.hardware import describe_hardware  # noqa: E402
from moe_core.resolution import detect_environment  # noqa: E402

STAGES = {"checks": run_checks, "benchmarks": run_benchmarks, "stress": run_stress}
MOST_WORKERS = 16  # each has a CUDA context of its own


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STAGES)
    parser.add_argument("--seconds", type=float, default=520, help="the limit for all of it")
    parser.add_argument("--output", type=Path, help="write here, in the checkout's layout")
    parser.add_argument("--archive", type=Path, help="keep results and logs in this .tgz too")
    parser.add_argument("--workers", type=int, default=min(MOST_WORKERS, count_cores()))
    parser.add_argument("--tiny", action="store_true", help="a few jobs of each kind, tiny shapes")
    parser.add_argument("--rehearse", action="store_true", help="--tiny, on the CPU")
    arguments = parser.parse_args()
    if arguments.workers < 1 or not arguments.seconds > 0:
        parser.error("--workers and --seconds must be positive")
    if (arguments.rehearse or arguments.tiny) and arguments.output is None:
        parser.error("--rehearse and --tiny need --output: their results are not to be committed")
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --rehearse runs on the CPU")
    if not arguments.rehearse and "TRITON_INTERPRET" in os.environ:
        parser.error("unset TRITON_INTERPRET: the kernels would not run on the GPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
    # The workers fill the cores already, and an image's pytest plug-ins may be broken.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ[name] = "1"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # stages then save

    device = torch.device("cpu") if arguments.rehearse else torch.device("cuda", 0)
    is_tiny = arguments.tiny or arguments.rehearse
    versions = {"torch": torch.__version__, **dict(detect_environment(device).providers or ())}
    run = Run(
        device=device.type,
        is_tiny=is_tiny,
        workers=arguments.workers,
        output=(arguments.output or ROOT).resolve(),
        archive=arguments.archive and arguments.archive.resolve(),
        conditions={"device": describe_hardware(device), "versions": versions, "tiny": is_tiny},
        started=STARTED,
    )
    run.say(f"{run.conditions}, {run.workers} workers")
    shares = {arguments.only: 1.0} if arguments.only else {"checks": 0.5, "benchmarks": 1.0}
    passed = True
    for name, share in shares.items():
        stage = STAGES[name](run, STARTED + share * arguments.seconds)
        for group, verdict in stage.verdicts().items():
            print(f"  {group}: {verdict}")
        run.say(f"{name}: {stage.verdict()}")
        passed &= stage.passed
    print(f"Results are in {run.results}, and each job's output is in {run.logs}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
