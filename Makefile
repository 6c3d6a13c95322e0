# Every target sets up what it needs, in .venv.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALLED := $(VENV)/installed-torch-$(TORCH)
CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo test test-ops test-install lint format bench build clean

demo: build
	$(BIN)/python -m torch_mydev demo

test: build $(INSTALLED)-test
	$(BIN)/python -m pytest $(ARGS)

# Every sample of torch's op database; `make test` takes the first few of each op.
test-ops: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/test_op_db.py $(ARGS)

# Each way to install the package. It compiles from cold, twice.
test-install: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/package/test_install.py $(ARGS)

lint: $(INSTALLED)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo clang-format --dry-run --Werror
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(INSTALLED)-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(CXX_FILES)

bench: build
	$(BIN)/python benchmarks/run.py $(ARGS)

# The import compiles what has changed.
build: $(INSTALLED)
	$(BIN)/python -c "import torch_mydev"

clean:
	rm -rf build dist *.egg-info

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH)
	$(PIP) --editable '.[demo]'
	rm -f $(VENV)/installed-*
	touch $@

$(INSTALLED)-%: $(INSTALLED)
	$(PIP) --editable '.[$*]'
	touch $@
