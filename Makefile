PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
TESTS ?= tests
# transformers' own server would pull newer releases into that environment.
NEEDS_SERVING := tests/test_server.py::test_transformers_server_matches_local_generator
NBVAL = env -u VLM_CULTURE_DATA XDG_DATA_HOME="$$(mktemp -d)" OMP_NUM_THREADS=1 \
	$(BIN)/pytest --nbval-lax --nbval-current-env --numprocesses 2 --dist loadscope
# Modules are compiled when first imported, which is quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: book test slow lowest lint benchmarks

book: $(VENV)/.book
	$(BIN)/vlm-culture build

# In their own order, the long tests of whole books come first.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadscope --no-loadscope-reorder
	$(NBVAL) notebooks/*/

# Each of these notebooks computes every table of the book.
slow: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow
	$(NBVAL) notebooks/*.ipynb

# The tests on the oldest release that pyproject.toml allows of each dependency.
lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest $(TESTS) --deselect $(NEEDS_SERVING)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: $(VENV)/.test
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(VENV)/.book: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable ".[models,ray,dev]"
	touch $@

$(LOWEST)/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable ".[models,ray]"
	$(BIN)/uv pip install --quiet --python $(LOWEST) hatchling hypothesis playwright pytest
	touch $@
