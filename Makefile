PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt

# One environment, filled as far as a target needs: gpumuster alone, or with the development tools.
INSTALLED = .venv/installed
READY = .venv/ready
COMPILED = core/gpumuster_core/_compiled.abi3.so

SANITIZE = -g -fsanitize=address,undefined -fno-sanitize-recover=all
FUZZ_SECONDS ?= 600

.PHONY: demo test test-units test-cluster test-slow test-hosts test-gpu test-emulated test-fallback test-sanitized
.PHONY: test-fallback-units test-fallback-cluster soak fuzz fuzz-python fuzz-compiled lint bench screenshot model

demo test test-units test-cluster test-slow test-hosts test-gpu test-emulated soak bench screenshot: $(COMPILED)

# Python must keep the bytecode that it compiles, or every rank would compile torch again.
demo: $(INSTALLED)
	@PYTHONDONTWRITEBYTECODE= $(BIN)/gpumuster demo

# Side by side, since the cluster's tests spend much of their time waiting. Each half's output comes when it has ended.
test: $(READY)
	@$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-units test-cluster

test-units: $(READY)
	$(BIN)/pytest tests/unit tests/paths

test-cluster: $(READY)
	$(BIN)/pytest tests/cluster -m "not slow"

# The suites about rows, with the Python path in every process.
test-fallback: test-fallback-units test-fallback-cluster

test-fallback-units: $(READY)
	GPUMUSTER_COMPILED=0 $(BIN)/pytest \
		$(patsubst %,tests/unit/test_%.py,against_torch batches bounded_use optimizers replacing replay stopped_nodes \
			tensor_likeness weights)

test-fallback-cluster: $(READY)
	GPUMUSTER_COMPILED=0 $(BIN)/pytest $(patsubst %,tests/cluster/test_%.py,rows tables_on_ranks)

# A copy of the core is built with GCC's sanitizers. A finding ends its process, and its report fails the target.
test-sanitized: $(READY)
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r hatch_build.py core build/sanitized
	CC=gcc CFLAGS='$(SANITIZE)' GPUMUSTER_REQUIRE_COMPILED=1 $(BIN)/python build/sanitized/hatch_build.py
	gcc -fsyntax-only -Wall -Wextra -Werror -Icore/compiled tests/paths/fuzzer.c
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:log_path=$(CURDIR)/build/sanitized/report \
		UBSAN_OPTIONS=log_path=$(CURDIR)/build/sanitized/report \
		PYTHONMALLOC=malloc PYTHONPATH=$(CURDIR)/build/sanitized/core $(BIN)/pytest tests/paths; \
		failed=$$?; ! cat build/sanitized/report.* 2> /dev/null && exit $$failed

# The tests that start clusters of their own, and the longest of those that share one.
test-slow: $(READY) model
	$(BIN)/pytest tests/slow
	$(BIN)/pytest tests/cluster -m slow

# Several hosts, as network namespaces. It needs root.
test-hosts: $(READY)
	$(BIN)/pytest tests/hosts

soak: $(READY)
	SOAK_SECONDS=$${SOAK_SECONDS:-600} $(BIN)/pytest -s tests/slow/test_soak.py

fuzz: fuzz-python fuzz-compiled

fuzz-python: $(READY)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/support/fuzzing.py -max_total_time=$(FUZZ_SECONDS) -malloc_limit_mb=17000

# It needs clang with libFuzzer. Large allocations are made to fail, which is quick and tests that too.
fuzz-compiled:
	mkdir -p build/fuzz/corpus
	clang -std=gnu11 -O1 -fno-math-errno $(SANITIZE) -fsanitize=fuzzer -DCHUNK_BYTES=64u -Icore/compiled -o build/fuzz/fuzzer \
		tests/paths/fuzzer.c $(filter-out %/module.c,$(wildcard core/compiled/*.c))
	cd build/fuzz && ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=64 \
		./fuzzer corpus -max_total_time=$(FUZZ_SECONDS) -use_value_profile=1 -malloc_limit_mb=17000 -close_fd_mask=2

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

# The benchmarks go on without Monarch or TorchRec where it cannot be installed. TorchRec's own list of dependencies
# would bring FBGEMM's CUDA build.
bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]" \
		|| $(BIN)/pip install --quiet --constraint constraints.txt matplotlib mpich mpi4py
	$(INSTALL) pyre-extensions && $(INSTALL) --no-deps fbgemm-gpu-cpu torchrec \
		|| echo "TorchRec could not be installed, so training steps are not compared with it."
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
