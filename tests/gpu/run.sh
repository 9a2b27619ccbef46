#!/usr/bin/env bash
# make test-kernels: interpret the Triton kernels, and compile them. Neither needs a GPU.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}
export CUDA_VISIBLE_DEVICES=

# The oldest triton that the unit accepts. Its ptxas has a register race that the newest lacks.
oldest=$PWD/build/triton-3.6.0
if [[ ! -d $oldest ]]; then
    rm -rf "$oldest.partial"
    "$python" -m pip install --quiet --no-deps --no-compile --target "$oldest.partial" triton==3.6.0
    mv "$oldest.partial" "$oldest"
fi

compile() {
    "$python" -m pytest -q -m kernels tests/gpu/test_plan.py
    "$python" -m tests.gpu.compile_check "$@"
}

# Triton reads the variable once, on import, so each half has processes of its own.
TRITON_INTERPRET=1 "$python" -m pytest -q -m kernels tests/gpu &
interpreting=$!
trap 'kill "$interpreting" 2>/dev/null || true' EXIT
unset TRITON_INTERPRET
compile
PYTHONPATH=$oldest${PYTHONPATH:+:$PYTHONPATH} compile --sm 90
wait "$interpreting"
