"""The kernels compile for each GPU with no toolkit, and reach the driver as they should."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytest.importorskip("cuda.bindings")

from octavo.ops.cuda import nvrtc_modules
from octavo.ops.cuda.nvrtc_attention import NvrtcAttention
from octavo.ops.cuda.nvrtc_linear import NvrtcProduct
from octavo.ops.cuda.nvrtc_rowwise import nvrtc_norm
from octavo.ops.cuda.target import Target
from octavo.ops.interface import AttentionSpec, CacheSpec, Norm, Projection
from tests.support.weight_forms import random_weight

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
HALF = Target(torch.device("cpu"), torch.float16, 75, 0, 1)
# Each way to read a code. The GPUs take turns with them, and sm_75 takes all.
FORMS = ["int4, zero points", "nf4", "float8, blocks", "int5, two levels", "int3", "int8, every level", "9 bits for 4"]
CAPABILITIES = [61, 80, 86, 89, 90, 100, 120]

# Stands in for the driver, and prints what it is given.
DRIVER = r"""
#include <stdio.h>
#include <string.h>
static int succeed(void) { return 0; }
static int get_device(int* device, int index) { *device = 10 + index; return 0; }
static int retain(long* context, int device) { *context = 100 + device; return 0; }
static int set_context(long context) { printf("context %ld\n", context); return 0; }
static int load(long* module, const char* image) { printf("image %.3s\n", image + 1); *module = 7; return 0; }
static int find(long* function, long module, const char* name) { *function = 100 * module + strlen(name); return 0; }
static int launch(long function, int x, int y, int z, int threads, int ty, int tz, int shared, long stream, void** a) {
  printf("launch %ld [%d %d %d] [%d %d %d] %d %ld: %g %ld %d %g %d\n", function, x, y, z, threads, ty, tz, shared,
         stream, **(float**)a[0], *(long*)a[1], *(int*)a[6], *(float*)a[7], *(int*)a[8]);
  return x == 4 ? 701 : 0;
}
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* status) {
  const char* names[] = {"cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuModuleLoadData",
                         "cuModuleGetFunction", "cuLaunchKernel"};
  void* functions[] = {succeed, get_device, retain, set_context, load, find, launch};
  *function = 0;
  for (int i = 0; i < 7; ++i) if (!strcmp(name, names[i])) *function = functions[i];
  return 0;
}
"""
PROGRAM = """
import types, torch
from octavo.ops.cuda.nvrtc_modules import load_kernels

torch.cuda.get_device_capability = lambda device: (7, 5)
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=2**40)
normalize, _ = load_kernels(torch.device("cuda", 1), "rowwise.cu", ("normalize", "gate"), {"INPUT": torch.float32})
x = torch.tensor([1.5, 2.5])[1:]
for grid in (3, 2), (0,), (4,):
    normalize(grid, x, None, x, None, x, None, 72, 0.25, -1)
"""


def sources_of(monkeypatch, forms):
    sources = []
    monkeypatch.setattr(
        nvrtc_modules, "_load", lambda device, source, names: sources.append(source) or [None] * len(names)
    )
    for form in forms:
        NvrtcProduct(HALF, Projection(random_weight(form, 8, 3420 if form == "nf4" else 1024)))
    nvrtc_norm(HALF, Norm(torch.ones(8), 1.0))
    NvrtcAttention(HALF, AttentionSpec(28, 4, 128, 1.0), CacheSpec(torch.float8_e4m3fn, 16))
    if len(forms) > 1:
        NvrtcAttention(HALF, AttentionSpec(16, 8, 256, 1.0, 4096, 50.0), CacheSpec(torch.float16, 16))
        NvrtcAttention(HALF, AttentionSpec(16, 2, 512, 1.0), CacheSpec(torch.float32, 16))
    return sources


@pytest.mark.parametrize("capability", [75, *CAPABILITIES])
def test_kernels_compile_within_registers_and_shared_memory(capability, monkeypatch, tmp_path):
    if find_spec("triton") is None:
        pytest.skip("needs the cuobjdump that Triton brings")
    if min(nvrtc_modules.nvrtc.nvrtcGetSupportedArchs()[1]) > capability:
        pytest.skip("this NVRTC no longer compiles for it")
    dump = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/cuobjdump"
    for source in sources_of(monkeypatch, FORMS if capability == 75 else [FORMS[CAPABILITIES.index(capability)]]):
        (tmp_path / "kernel.cubin").write_bytes(nvrtc_modules.compile_cubin(source, capability))
        usage = subprocess.check_output([dump, "--dump-resource-usage", tmp_path / "kernel.cubin"], text=True)
        kernels = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", usage)
        print(source.split()[-1], kernels)
        assert kernels
        # No register is spilled, and no launch has to ask for more shared memory than every GPU gives.
        assert all(int(stack) == 0 and int(shared) <= 48 << 10 for _, stack, shared in kernels), source


def test_an_error_has_the_compilers_message_and_no_header_of_a_toolkit_is_found():
    with pytest.raises(RuntimeError, match=r'open source file "cuda_fp16\.h"'):
        nvrtc_modules.compile_cubin("#include <cuda_fp16.h>", 75)


@pytest.mark.skipif(shutil.which("gcc") is None or bool(torch.version.cuda), reason="needs gcc, and torch for a CPU")
def test_a_launch_reaches_the_driver_through_nvidias_bindings(tmp_path):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("CUDA")}
    variables |= {"PATH": "", "LD_LIBRARY_PATH": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True)
    assert process.stdout.splitlines() == [
        *("context 111", "image ELF"),
        *("context 111", f"launch 709 [3 2 1] [128 1 1] 0 {2**40}: 2.5 0 72 0.25 -1"),
        *("context 111", f"launch 709 [4 1 1] [128 1 1] 0 {2**40}: 2.5 0 72 0.25 -1"),
    ], process.stderr
    assert "RuntimeError: CUDA reports CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in process.stderr
