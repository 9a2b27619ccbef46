#!/usr/bin/env bash
# make test-kernels: interpret the Triton kernels, and compile them. Neither needs a GPU.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}

# Triton reads the variable once, on import, so each half has a process of its own.
TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= "$python" -m pytest -q -m kernels tests/gpu &
interpreting=$!
env -u TRITON_INTERPRET "$python" -m tests.gpu.compile_check
compiled=$?
wait "$interpreting" && exit "$compiled"
