#!/bin/sh
# The CPU kernels under the address and undefined-behaviour sanitizers. Needs cmake.
exec "$(dirname "$0")/native/run.sh" sanitize
