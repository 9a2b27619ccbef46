#!/usr/bin/env bash
# From text to a balanced model on two ranks. Usage: run.sh FOLDER TEXT...
# FOLDER gets the loads, the placement, a picture, and the generated text as JSON.
set -euo pipefail
model=ibm-granite/granite-3.1-1b-a400m-instruct
folder=$1
shift
mkdir -p "$folder"

moe-core eplb record $model "$@" --max-batches 2 -o "$folder/loads.safetensors"
moe-core eplb plan "$folder/loads.safetensors" --ranks 2 --num-slots 34 -o "$folder/placement.yaml"
moe-core eplb report "$folder/loads.safetensors" "$folder/placement.yaml" --ranks 2 \
    --plot "$folder/loads.png"

# An edit by hand, as a Windows editor saves it: a byte-order mark, a comment and a quoted number.
awk 'BEGIN { printf "\357\273\277# Checked.\r\n" } { sub(/: 34$/, ": \"34\""); printf "%s\r\n", $0 }' \
    "$folder/placement.yaml" > "$folder/edited.yaml"
cp "$(dirname "$0")/moe.yaml" "$folder"
torchrun --standalone --nproc-per-node 2 -m moe_core generate $model "The capital of France is" \
    --raw --max-new-tokens 12 --dtype float32 --device cpu --config "$folder/moe.yaml" --json |
    tee "$folder/generated.json"
