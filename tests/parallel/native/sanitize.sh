#!/bin/sh
# The shared-memory exchanges under the thread sanitizer, and then the address and UB sanitizers.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
source=$here/../../../moe_core/comm/csrc
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

for sanitizers in thread address,undefined; do
  "${CXX:-c++}" -std=c++17 -Og -g1 -pthread -fsanitize=$sanitizers -fno-sanitize-recover=all \
    -I"$source" "$here/check.cpp" "$source/channel.cpp" "$source/rows.cpp" -o "$build/check"
  TSAN_OPTIONS=halt_on_error=1 "$build/check"
done
