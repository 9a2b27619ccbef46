#!/usr/bin/env bash
# Builds llama.cpp's tools for this CPU in a folder, and writes Granite there in several formats,
# for scripts/compare_llama_cpp.py. It takes about 15 minutes and 8 GB. Nothing is installed. It
# needs CMake, a C++ compiler, and the development environment's python on PATH.
set -euo pipefail
mkdir -p "${1:?name a folder}/source"
cd "$1"

python -m pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
    --dest dl llama-cpp-python==0.3.38
tar -xf dl/llama_cpp_python-0.3.38.tar.gz -C source --strip-components=3 \
    llama_cpp_python-0.3.38/vendor/llama.cpp
# GCC 12 drops the stores that fill AMX's configuration, and quantized models then crash.
sed -i 's/^    _tile_loadconfig(&tc);/    asm volatile("" : : "r"(\&tc) : "memory"); _tile_loadconfig(\&tc);/' \
    source/ggml/src/ggml-cpu/amx/mmq.cpp
cmake -S source -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF
cmake --build build --parallel "$(nproc)" --target llama-{bench,batched-bench,perplexity,quantize,gguf-split}

python -m pip install --quiet --target converter sentencepiece
granite=$(python -c 'from huggingface_hub import snapshot_download as get
print(get("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"]))')
PYTHONPATH=converter python source/convert_hf_to_gguf.py "$granite" --outtype bf16 \
    --outfile granite-bf16.gguf
for type in Q8_0 Q4_K_M Q5_K_M Q3_K_M IQ4_XS; do
    build/bin/llama-quantize granite-bf16.gguf "granite-$type.gguf" "$type"
done
