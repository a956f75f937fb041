PYTHON ?= python3
# The release that CI and the published figures use. docs/install.md has the tested range.
TORCH ?= torch==2.13.0
OLDEST_PYTHON ?= 3.10
PYTEST := pytest -q -n logical --maxprocesses 4 --dist worksteal
BIN := .venv/bin

.PHONY: demo test test-sweeps test-long test-oldest test-newest test-arm mutations lint docs benchmark compile-matrix gpu-check gpu-tune models

demo: .venv/lfattn-installed
	$(BIN)/python -m examples.long_document $(ARGS)

test: .venv/tools-installed
	$(BIN)/$(PYTEST) -m "not sweep" $(ARGS)

test-sweeps: .venv/tools-installed
	$(BIN)/$(PYTEST) -m sweep $(ARGS)

test-long: .venv/tools-installed
	HYPOTHESIS_PROFILE=long $(BIN)/$(PYTEST) -k matches_dense $(ARGS)

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/$(PYTEST) $(ARGS)

# Resolves anew each time. uv reads none of pip's settings, so a cap there doesn't hold it back.
test-newest: $(BIN)/uv
	$(BIN)/uv venv --allow-existing --seed --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --compile-bytecode --python .venv-newest --upgrade --editable ".[test]"
	.venv-newest/bin/$(PYTEST) $(ARGS)

test-arm: .venv/tools-installed
	LFATTN_TEST_MODE=arm $(BIN)/pytest -q -k "tvm or neon" compile_tests/arm \
		compile_tests/semantics/test_properties.py compile_tests/semantics/test_diagonal_mm.py \
		compile_tests/stress/test_edges.py $(ARGS)

mutations: .venv/tools-installed
	$(BIN)/python -m devtools.mutations $(ARGS)

lint: .venv/tools-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

docs: .venv/tools-installed
	$(BIN)/python -m sphinx --conf-dir docs --fresh-env --fail-on-warning --quiet . build/docs
	@echo "Open build/docs/index.html in a browser."

benchmark: .venv/tools-installed
	$(BIN)/python -m benchmarks $(ARGS)

compile-matrix: .venv/tools-installed
	$(BIN)/python -m devtools.compile_matrix $(ARGS)

models: .venv/tools-installed
	$(BIN)/python -m devtools.census

# These install nothing, so that they run with no network on the packages that the machine has.
gpu-check:
	$(PYTHON) -m devtools.gpu_check $(ARGS)

gpu-tune:
	$(PYTHON) -m devtools.tune $(ARGS)

.venv/lfattn-installed: pyproject.toml
	@echo "Installing torch, transformers and TVM into .venv. This takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[examples]"
	touch $@

.venv/tools-installed: .venv/lfattn-installed
	@echo "Installing the test and lint tools into .venv."
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@

$(BIN)/uv: | .venv/tools-installed
	$(BIN)/pip install --quiet uv

# uv can resolve to the lower bounds in pyproject.toml, and pip can't.
.venv-oldest/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --clear --seed --python $(OLDEST_PYTHON) .venv-oldest
	$(BIN)/uv pip install --compile-bytecode --python .venv-oldest --resolution lowest-direct --editable ".[test]"
	touch $@
