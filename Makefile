PYTHON ?= python3
DEFAULT_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
C_FILES := $(wildcard kernels/cpu/*/*.[ch]) kernels/cpu/api.h kernels/cpu/compile_flags.txt

.PHONY: serve install test test-tier2 gpu-check gpu-wheels lint lock

# llama-server's variable is the weakest source of settings, so a model that is named in any other way replaces this.
serve: install
	@exec env $(if $(LLAMA_ARG_MODEL)$(LLAMA_ARG_HF_REPO),,LLAMA_ARG_HF_REPO=$(DEFAULT_MODEL)) $(BIN)/treadle serve $(ARGS)

install: .venv/built

test: .venv/built .venv/has-dev
	$(PYTEST) -m "not tier2"

# Also needs the programs that docs/development.md lists.
test-tier2: .venv/built .venv/has-dev .venv/has-oracles .venv/has-cuda
	$(PYTEST) -m tier2

# Installs nothing, so that it works with no network. docs/cuda.md says what it needs.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

gpu-wheels: .venv/built
	@$(BIN)/python benchmarks/gpu_wheels.py $(ARGS)

lint: .venv/built .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) $$(cat kernels/cpu/compile_flags.txt) -Werror -fsyntax-only -Ikernels/cpu kernels/cpu/*/*.c

# Needs uv. It keeps the versions that are locked, unless UPGRADE=--upgrade is given.
COMPILE := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
lock:
	$(COMPILE) $(UPGRADE) --extra dev -o requirements/dev.txt
	$(COMPILE) -c requirements/dev.txt -o requirements/serve.txt

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "Treadle needs Python 3.11 to 3.14: set PYTHON")'
	$(PYTHON) -m venv .venv
	@touch $@

# The tests import little of these large packages, so they are left to compile what they need.
.venv/has-oracles .venv/has-cuda: PIP += --no-compile
.PRECIOUS: .venv/has-%
.venv/has-%: requirements/%.txt .venv/created
	@echo "Installing the packages in $<"
	$(PIP) -r $<
	@touch $@

.venv/built: .venv/has-serve pyproject.toml setup.py $(C_FILES)
	@echo "Compiling the kernels"
	$(PIP) --verbose --no-deps --editable .
	@touch $@
