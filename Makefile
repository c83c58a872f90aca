# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The PyTorch to install if the environment has none. Any pip arguments will do.
TORCH ?= torch
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct

BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: serve test lint format install

serve: install
	$(BIN)/octavo serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: install
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

install: $(VENV)/installed

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install $(TORCH)
	touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml CMakeLists.txt csrc/CMakeLists.txt $(NATIVE_SOURCES)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
