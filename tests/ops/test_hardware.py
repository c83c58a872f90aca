import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from octavo.ops.hardware import Gpu, read_environment


@pytest.mark.slow
def test_reading_imports_no_gpu_package_and_the_kernels_load_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None; from octavo.ops.cpu import _native; del sys.modules['torch'];"
        "from octavo.ops.hardware import read_environment;"
        "print(read_environment().native_head_limit, 'triton' in sys.modules, 'flashinfer' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["512", "False", "False"]


def test_variables_reach_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", " FLASHINFER ")
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    monkeypatch.setenv("OCTAVO_CPU_ISA", "portable")
    found = read_environment()
    assert (found.asked_attention, found.asked_flashinfer_sampler) == ("FLASHINFER", "1")
    assert found.asked_instruction_set == "portable"


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])


def test_gpus_are_read_from_old_and_new_versions_of_torch(cuda_build, monkeypatch):
    old = SimpleNamespace(name="T4", major=7, minor=5, total_memory=15, multi_processor_count=40)
    new = SimpleNamespace(**vars(old), shared_memory_per_block_optin=1234)
    monkeypatch.setattr(torch.cuda, "get_device_properties", [old, new].__getitem__)
    assert read_environment().gpus == (Gpu(0, "T4", 75, 15, 65536, 40), Gpu(1, "T4", 75, 15, 1234, 40))


def test_what_torch_says_of_a_broken_driver_is_kept(cuda_build, monkeypatch):
    def fail(index):
        raise RuntimeError("Cannot re-initialize CUDA.\nMore.")

    monkeypatch.setattr(torch.cuda, "get_device_properties", fail)
    assert read_environment().cuda_error == "Cannot re-initialize CUDA"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1))
    assert read_environment().cuda_error == "The driver is too old"


@pytest.mark.skipif(sys.platform == "win32", reason="the fake nvidia-smi is a shell script")
@pytest.mark.parametrize(("script", "names"), [("echo 'Tesla T4'", ("Tesla T4",)), ("echo 'No devices'; exit 6", ())])
def test_the_driver_is_asked_where_torch_has_no_gpu(monkeypatch, tmp_path, script, names):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", None)
    assert read_environment().unreachable_gpus == names
