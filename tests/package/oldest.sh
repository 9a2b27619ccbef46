#!/usr/bin/env bash
# Runs tests with each dependency at the lowest version that pyproject.toml states: first the
# layer's own, and then the extras', which raise some of those.
# PyPI has that torch only as a CUDA build, so this downloads about 4 GB.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$PYTHON" -m pip install --quiet --target tools uv
export UV_CACHE_DIR=$work/cache VIRTUAL_ENV=$work/env
tools/bin/uv venv --quiet --python "$PYTHON" env

lowest() {  # "dependencies" or an extra's name ...
  "$PYTHON" - "$root/pyproject.toml" "$@" <<'END'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
lists = project["optional-dependencies"] | {"dependencies": project["dependencies"]}
for requirement in (r for name in sys.argv[2:] for r in lists[name] if "moe-core" not in r):
    name, version = requirement.split(",")[0].split(">=")
    print(f"{name}=={version}")
END
}
install() {
  tools/bin/uv pip install --quiet --requirements -
}

# The extensions do not depend on torch's version, so those of $PYTHON's install serve.
mkdir source
cp -r "$root"/{moe_core,backends/moe_backends,contracts/moe_contracts,examples,tests,pyproject.toml} source
cp -r "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"/moe_{core,backends} source
check() {
  (cd source && PYTHONPATH=$PWD ../env/bin/python -m pytest -q "$@")
}

lowest dependencies testing | install
check tests/{config,contracts,routing} tests/layer/test_{forward,graphs,resolution,state}.py \
  tests/training/test_{adapters,gradients,trainable}.py tests/cache/test_layer.py \
  tests/parallel/test_exchange.py tests/eplb/test_{balancer,planner}.py tests/bench/test_commands.py

# compressed-tensors writes the tests' checkpoints.
{ lowest dependencies | grep ^torch; lowest hf lora gguf plot; echo compressed-tensors; } | install
check tests/hf/test_{families,generate}.py tests/gguf/test_{models,tokenizer,types}.py \
  tests/training/test_peft.py tests/eplb/test_cli.py
