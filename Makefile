# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The PyTorch to install if the environment has none. Any pip arguments will do.
TORCH ?= torch
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
MINGW ?= x86_64-w64-mingw32

BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc -name '*.h' -o -name '*.cpp')

.PHONY: serve test lint format mingw install

serve: install
	$(BIN)/octavo serve $(MODEL) $(ARGS)

test: install $(VENV)/flashinfer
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

# Builds the kernels for Windows, unoptimised, and looks for the aligned moves of wide vectors that would fault there.
mingw: install
	$(BIN)/cmake -S build_support/mingw -B build/mingw -G 'Unix Makefiles' -DCMAKE_CXX_COMPILER=$(MINGW)-g++-posix
	$(MAKE) --no-print-directory -C build/mingw -j 2
	$(MINGW)-objdump --disassemble --no-show-raw-insn build/mingw/libkernels.dll > build/mingw/kernels.s
	grep -q vpdpbusd build/mingw/kernels.s
	! grep -E -m 5 'vmov(ap[sd]|dqa).*%[yz]mm' build/mingw/kernels.s

install: $(VENV)/installed

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install $(TORCH)
	touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml build_support/octavo_build.py CMakeLists.txt csrc/CMakeLists.txt $(NATIVE_SOURCES)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

# Only what FlashInfer needs to import: the rest is large, and nothing here may touch torch.
$(VENV)/flashinfer: tests/support/flashinfer-requirements.txt | $(VENV)/created
	$(BIN)/python -m pip install --no-deps --no-compile --requirement $<
	touch $@
