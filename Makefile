# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# pip's arguments for the PyTorch of a new environment. Default: the CPU build, unless there is an NVIDIA GPU.
TORCH ?= $$($(BIN)/python build_support/choose_torch.py $(TORCH_CPU_INDEX))
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
MINGW ?= x86_64-w64-mingw32
ARM ?= aarch64-linux-gnu

BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc -name '*.h' -o -name '*.cpp')
FORMATTED := $(NATIVE_SOURCES) $(wildcard src/octavo/ops/cuda/kernels/* tests/support/*.h benchmarks/*.cpp)
# The native tests need the environment only where the system has no CMake.
CMAKE ?= $(or $(shell command -v cmake),$(BIN)/cmake)
CMAKE_SETUP := $(if $(filter $(BIN)/cmake,$(CMAKE)),install)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: serve gpu-check test test-all test-native test-arm test-sanitizers lint format mingw install

serve: $(VENV)/serving
	$(BIN)/octavo serve $(MODEL) $(ARGS)

# The quick tier: every package, on tiny models.
test: install $(VENV)/flashinfer
	$(BIN)/pytest -m 'not slow' $(ARGS)

# Both tiers. The slow one has the real models, the sweeps, and the tests that start many processes.
test-all: test
	$(BIN)/pytest -m slow $(ARGS)

# Needs no network, so it installs nothing. It takes $(VENV) if that has the tests' tools, and else $(PYTHON)'s environment.
gpu-check:
	$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# Builds csrc/tests in build/$(1), with the CMake arguments $(2).
define build_native_tests
$(CMAKE) -S csrc/tests -B build/$(1) -G 'Unix Makefiles' --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF $(2)
$(CMAKE) --build build/$(1) --parallel $(JOBS) -- --no-print-directory
endef

test-native: $(CMAKE_SETUP)
	$(call build_native_tests,native,-DCMAKE_BUILD_TYPE=Release)
	build/native/octavo_tests

# The first CPU has the matrix product, the second only the dot product, and the third neither.
test-arm: $(CMAKE_SETUP)
	$(call build_native_tests,arm,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_CXX_COMPILER=$(ARM)-g++ -DCMAKE_CXX_FLAGS=-Werror -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu max build/arm/octavo_tests i8mm
	qemu-aarch64 -cpu neoverse-n1 build/arm/octavo_tests neon
	qemu-aarch64 -cpu cortex-a72 build/arm/octavo_tests portable

# Unoptimised, so that no access is optimised away before it is checked. With UBSan, GCC warns of every loop
# that it cannot unroll, and only -w stops that.
test-sanitizers: ADDRESS := address,undefined,float-cast-overflow
# Older sanitizers cannot place their memory where the kernel randomises more than 28 bits of an address.
test-sanitizers: UNRANDOMISED = $(shell setarch -R true 2>/dev/null && echo setarch -R)
test-sanitizers: $(CMAKE_SETUP)
	$(call build_native_tests,address,-DCMAKE_CXX_FLAGS='-g1 -w' -DOCTAVO_SANITIZERS=$(ADDRESS))
	$(UNRANDOMISED) build/address/octavo_tests
	$(call build_native_tests,thread,-DCMAKE_CXX_FLAGS=-g1 -DOCTAVO_SANITIZERS=thread)
	TSAN_OPTIONS=halt_on_error=1 $(UNRANDOMISED) build/thread/octavo_tests

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: install
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(FORMATTED)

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

PACKAGE := $(VENV)/created pyproject.toml build_support/octavo_build.py CMakeLists.txt csrc/CMakeLists.txt \
	$(filter-out csrc/tests/%,$(NATIVE_SOURCES))

$(VENV)/serving: $(PACKAGE)
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/installed: $(PACKAGE)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ $(VENV)/serving

# Only what FlashInfer needs to import: the rest is large, and nothing here may touch torch.
$(VENV)/flashinfer: tests/support/flashinfer-requirements.txt | $(VENV)/created
	$(BIN)/python -m pip install --no-deps --no-compile --requirement $<
	touch $@
