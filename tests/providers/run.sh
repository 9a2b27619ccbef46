#!/usr/bin/env bash
# Checks each provider unit against its provider, without a GPU. Run from the repository's root.
# Each provider gets a folder of its own, without its torch pin: all borrow $PYTHON's torch.
set -euo pipefail

PYTHON=${PYTHON:-python}
root=$PWD/build/providers
tests=tests/providers

install() {  # FOLDER REQUIREMENT...
    local folder=$root/$1
    shift
    if [[ -f $folder/requirements && $(<"$folder/requirements") == "$*" ]]; then
        return
    fi
    rm -rf "$folder"
    "$PYTHON" -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$folder" "$@"
    echo "$*" > "$folder/requirements"
}

check() {  # PATH PYTEST-ARGUMENT...
    PYTHONPATH=$1${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" -m pytest -q -m providers "${@:2}"
}

install deepgemm sgl-deep-gemm==0.2.5
install deepgemm-oldest sgl-deep-gemm==0.1.5.post1
install marlin vllm==0.36.0
install marlin-oldest vllm==0.35.0
install flashinfer-oldest flashinfer-python==0.7.6.post1
install deepep sgl-deep-ep==0.1.2.post1
install uv uv
# After the first two lines, these are what importing FlashInfer needs.
install flashinfer flashinfer-python==0.7.8 \
    nvidia-cutlass-dsl{,-libs-base,-libs-core,-libs-cu13}==4.9.0 \
    apache-tvm-ffi==0.1.16 cuda-bindings==13.5.1 cuda-pathfinder einops nvidia-ml-py portalocker \
    tabulate requests certifi charset-normalizer urllib3

export FLASHINFER_NO_DOWNLOAD=1 FLASHINFER_WORKSPACE_BASE=$root/flashinfer-cache
export PATH=$root/uv/bin:$PATH UV_CACHE_DIR=$root/uv-cache

check "$root/deepgemm" $tests -k deepgemm
check "$root/deepgemm-oldest" $tests/test_deepgemm_layouts.py $tests/test_calls.py -k deepgemm
check "$root/deepep" $tests -k deepep
check "$root/marlin" $tests -k marlin
check "$root/marlin-oldest" $tests/test_marlin_layouts.py $tests/test_calls.py -k marlin
flashinfer=$root/flashinfer:$root/flashinfer/nvidia_cutlass_dsl/dsl_packages
check "$flashinfer" $tests -k flashinfer --disable-warnings
check "$root/flashinfer-oldest:$flashinfer" $tests/test_flashinfer_layouts.py $tests/test_calls.py \
    $tests/test_transports.py -k flashinfer --disable-warnings
# PyPI has only a stub of tensorrt-llm.
check "" $tests -k "not (deepep or deepgemm or marlin or flashinfer)"
"$PYTHON" -m pytest -q $tests
