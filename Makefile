PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt

# One environment, filled as far as a target needs: gpumuster alone, or with the development tools.
INSTALLED = .venv/installed
READY = .venv/ready
COMPILED = core/gpumuster_core/_compiled.abi3.so

.PHONY: demo test test-slow test-hosts test-gpu test-emulated soak fuzz lint bench screenshot model

demo test test-slow test-hosts test-gpu test-emulated soak fuzz bench screenshot: $(COMPILED)

# Python must keep the bytecode that it compiles, or every rank would compile torch again.
demo: $(INSTALLED)
	@PYTHONDONTWRITEBYTECODE= $(BIN)/gpumuster demo

test: $(READY)
	$(BIN)/pytest tests/unit tests/cluster

# Each of these starts clusters of its own.
test-slow: $(READY) model
	$(BIN)/pytest tests/slow

# Several hosts, as network namespaces. It needs root.
test-hosts: $(READY)
	$(BIN)/pytest tests/hosts

soak: $(READY)
	SOAK_SECONDS=$${SOAK_SECONDS:-600} $(BIN)/pytest -s tests/slow/test_soak.py

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/support/fuzzing.py -max_total_time=600 -malloc_limit_mb=17000

# It fails where there is no GPU.
test-gpu: $(READY) model
	$(BIN)/pytest tests/gpu

# The same tests on emulated GPUs. It needs g++.
test-emulated: $(READY) model
	$(BIN)/python tests/emulation/machine.py $(BIN)/pytest tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The benchmarks go on without Monarch where it cannot be installed.
bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]" || $(BIN)/pip install --quiet matplotlib
	$(BIN)/python -m benchmarks

screenshot: $(READY)
	$(BIN)/python docs/screenshots.py

# A real embedding table, 90 MB. Without it, the tests that read it are skipped.
model: .venv/model
.venv/model: | $(READY)
	-$(BIN)/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 model.safetensors && touch $@

$(BIN)/python:
	@$(PYTHON) -m venv .venv

# Where it cannot be built, this warns and the targets use the Python path. The folder changes when a file is removed.
$(COMPILED): hatch_build.py $(wildcard core/compiled core/compiled/*.[ch]) | $(BIN)/python
	@$(BIN)/python hatch_build.py

# The demo imports a small part of torch and Ray, so each module is compiled at its first use and not here.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing gpumuster into .venv. The first time takes a minute or more."
	@$(INSTALL) --editable .
	@touch $@

# pip would compile on one core, and compileall uses all. It fails on files that are meant for other versions of Python.
$(READY): pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing gpumuster and its development tools into .venv. The first time takes a few minutes."
	@$(INSTALL) --editable ".[dev]"
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	@touch $(INSTALLED) $@
