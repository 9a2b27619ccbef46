#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, and uses it from outside the checkout.
# Dependencies are borrowed from $PYTHON's environment, without its editable install.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
libraries=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

try() {  # the unit that AUTO must pick, then the folders to import from
  PYTHONPATH="$2:$libraries" "$PYTHON" -S "$root/tests/package/use_install.py" "$1" "$work"
}
install() {
  "$PYTHON" -m pip install --quiet --no-deps --target "$@"
}

git clone --quiet "$root" checkout
try VanillaMoE checkout:checkout/backends:checkout/contracts

install pure --config-settings wheel.cmake=false "moe-core[hf] @ git+file://$work/checkout"
try VanillaMoE pure

"$PYTHON" -m build --outdir dist checkout >build.log || { cat build.log; exit 1; }  # the wheel is built from the sdist
install wheel dist/*.whl
try CpuFusedMoE wheel
PYTHONPATH="wheel:$libraries" "$PYTHON" -S wheel/bin/moe-core backends --json >/dev/null
