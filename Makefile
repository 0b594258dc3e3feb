PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
export PATH := $(BIN):$(PATH)

CXX_FILES = $(shell find csrc tests benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-all bench build lint format clean

demo: build
	$(BIN)/python -m torch_cpuops bench
	$(BIN)/python examples/quantize_model.py --optional
	$(BIN)/python examples/embed_sentences.py --optional

test: build
	$(BIN)/python -m pytest -m "not slow"

test-all: test
	$(BIN)/python -m pytest -m slow

bench: build
	$(BIN)/python -m pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks ops

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist torch_cpuops/_C.*

$(VENV)/requirements: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/installed: $(VENV)/requirements pyproject.toml
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
