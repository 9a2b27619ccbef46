# Every target sets up what it needs, in $(VENV).
SYSTEM_PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
export LLAMA_CPP ?= build/llama
export VLLM_VENV ?= build/vllm
PROMPT ?= Explain in two sentences what a mixture-of-experts layer does.

BIN := $(abspath $(VENV))/bin
export PYTHON := $(BIN)/python
export PATH := $(BIN):$(PATH)
PYTEST := "$(PYTHON)" -m pytest -q
# For tests of small tensors: spinning OpenMP threads would fight the other processes for cores.
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
NATIVE_SOURCES := CMakeLists.txt $(wildcard backends/moe_backends/cpu/csrc/* moe_core/comm/csrc/*)

.PHONY: install demo lint test test-slow test-granite test-kernels test-providers test-sanitizers \
	test-stand-in test-cpu-paths test-peers test-llama-cpp test-serving test-package \
	test-oldest evidence support clean

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(NATIVE_SOURCES) | $(VENV)/pyvenv.cfg
	"$(PYTHON)" -m pip install --quiet --upgrade pip
	"$(PYTHON)" -m pip install --quiet --editable ".[dev]" "$(TORCH)"
	touch "$@" "$(VENV)/.demo"

$(VENV)/pyvenv.cfg:
	$(SYSTEM_PYTHON) -m venv "$(VENV)"

# For a quick start it builds only this CPU's kernels, and leaves bytecode until it is imported.
$(VENV)/.demo: pyproject.toml $(NATIVE_SOURCES) | $(VENV)/pyvenv.cfg
	"$(PYTHON)" -m pip install --verbose --no-compile --editable ".[hf]" "$(TORCH)" \
		--config-settings cmake.define.MOE_THIS_CPU_ONLY=ON --config-settings build-dir=build/demo
	touch "$@"

demo: $(VENV)/.demo
	"$(BIN)/moe-core" generate "$(MODEL)" "$(PROMPT)"

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict
	"$(BIN)/lint-imports"

test: install
	$(ONE_THREAD) $(PYTEST) -n 2 --dist loadfile

test-slow: install
	$(ONE_THREAD) $(PYTEST) -n 2 -m slow

test-granite: install
	$(PYTEST) -m granite

test-kernels: install
	$(ONE_THREAD) bash tests/gpu/run.sh

test-stand-in: install
	$(ONE_THREAD) $(PYTEST) -n 2 --dist loadfile -m stand_in tests/stand_in

test-providers: install
	$(ONE_THREAD) bash tests/providers/run.sh

test-sanitizers: install
	bash tests/cpu/sanitize.sh
	bash tests/parallel/native/sanitize.sh

test-cpu-paths: install
	bash tests/cpu/native/run.sh emulate

test-peers: install
	$(PYTEST) -m peers

$(LLAMA_CPP)/granite-IQ4_XS.gguf: | install
	bash scripts/get_llama_cpp.sh "$(LLAMA_CPP)"

test-llama-cpp: $(LLAMA_CPP)/granite-IQ4_XS.gguf
	$(PYTEST) -m llama_cpp

test-serving: install
	bash scripts/get_vllm.sh "$(VLLM_VENV)"
	$(PYTEST) -m serving

test-package: install
	bash tests/package/run.sh

test-oldest: install
	$(ONE_THREAD) bash tests/package/oldest.sh

# ONLY names groups: cpu, interpreted, compiled, providers, strategies.
evidence: install
	$(ONE_THREAD) "$(PYTHON)" -m scripts.renew_evidence $(ONLY)

# After a change to a unit or to the kit, this marks their records as stale. It runs nothing.
support: install
	"$(PYTHON)" -m scripts.support_page

clean:
	rm -rf "$(VENV)" build dist
