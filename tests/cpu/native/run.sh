#!/bin/sh
# Builds check.cpp and runs it:
#   sanitize  this CPU's paths, under the address and undefined-behaviour sanitizers
#   emulate   the AVX-512, VNNI and AMX paths on any AVX2 CPU, through emulation.h
#   arm       the Arm paths; needs Debian's g++-aarch64-linux-gnu and qemu-user
set -eu
here=$(cd "$(dirname "$0")" && pwd)
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

compile() {
  cmake -S "$here" -B "$build" --log-level=WARNING "$@" >/dev/null
  cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" >/dev/null
}

case ${1:-} in
sanitize)
  compile -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
  "$build/check"
  ;;
emulate)
  compile -DCMAKE_CXX_FLAGS=-Og -DMOE_EMULATE=ON
  "$build/check" avx2_vnni avx512 avx512_vnni avx512_bf16 amx
  ;;
arm)
  compile -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
  qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu "$build/check" neon_dot neon_bf16 neon_i8mm
  ;;
*)
  echo "usage: $0 sanitize|emulate|arm" >&2
  exit 2
  ;;
esac
