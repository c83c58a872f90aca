"""Five set-ups on which vLLM has been reported not to start, each on a tiny model and against Transformers.

They run on this machine's GPU with the other machine's choices, or else on the CPU.
"""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo.ops.cuda import products
from octavo.weights.forms import FloatWeight
from octavo.weights.quantize import to_nf4
from tests.support.checkpoint_files import edit_tensors
from tests.support.cuda import HAS_GPU
from tests.support.divergence import divergence
from tests.support.fake_flashinfer import fake_flashinfer
from tests.support.machines import RTX_2080_TI, RTX_4090, T4, machine
from tests.support.quantized_models import quantize_in_place
from tests.support.simulated_gpus import simulating
from tests.support.tiny_models import save_tiny_model
from tests.support.vision_models import save_tiny_vision_model

pytestmark = pytest.mark.slow
# FlashInfer takes no smaller head.
HEADS_OF_64 = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 160}
# Ranks that share a GPU reach each other through the host, which no graph can hold.
TWO_RANKS = {"tensor_parallel_size": 2, "enforce_eager": HAS_GPU}


@contextmanager
def asking_for_flashinfer(gpu, is_installed):
    environment = machine(gpu, asked_attention="FLASHINFER")
    if is_installed:
        with fake_flashinfer(gpu.capability), simulating(replace(environment, flashinfer_version="0.7.8")):
            yield
    else:
        with simulating(environment):
            yield


def assert_ran_with(log, *kernels, has_graphs=True):
    line = next(line for line in log.splitlines() if "back end cuda" in line)
    assert all(kernel in line for kernel in kernels), line
    assert ("CUDA graphs" in line) == has_graphs
    assert "failed its check" not in log
    assert "without CUDA graphs" not in log


@pytest.mark.parametrize("attention", ["flashinfer", "triton"])
def test_qwen2_vl_in_fp8_with_flashinfer_asked_for(tmp_path, attention, monkeypatch, caplog):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}
    sizes = {"text_config": HEADS_OF_64 | {"rope_parameters": rope}, "vision_config": {"hidden_size": 128, "depth": 1}}
    floats = save_tiny_vision_model(tmp_path / "floats", "qwen2_vl", dtype=torch.bfloat16, **sizes)
    model = quantize_in_place(floats, tmp_path / "fp8", "fp8-dynamic", keep="visual")
    monkeypatch.setattr(products, "LARGE_ROWS", 8)
    # Rounding the activations to FP8 costs such a narrow model 1e-2.
    with asking_for_flashinfer(RTX_4090, attention == "flashinfer"):
        assert divergence(model, floats, kind="qwen2_vl", mm_processor_kwargs={"max_pixels": 12544}) < 0.04
    assert_ran_with(caplog.text, "bfloat16", f" attention: {attention}", "large products: float8")


def test_gptq_qwen2_5_on_windows_without_triton(tmp_path, caplog):
    floats = save_tiny_model(tmp_path / "floats", "qwen2", dtype=torch.float16, **HEADS_OF_64)
    model = quantize_in_place(floats, tmp_path / "gptq", "gptq-int4", group_size=32)
    with simulating(machine(T4 if HAS_GPU else RTX_4090, platform="win32", triton_version=None)):
        assert divergence(model, floats) < 2e-5
    assert_ran_with(caplog.text, "float16", "attention: nvrtc", "products: nvrtc", "norms: nvrtc", "activation: nvrtc")


@pytest.mark.parametrize("attention", ["flashinfer", "nvrtc"])
def test_gemma_2_on_a_t4_with_flashinfer_asked_for(tmp_path, attention, caplog):
    settings = {"head_dim": 64, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}
    model = save_tiny_model(tmp_path, "gemma2", dtype=torch.bfloat16, **HEADS_OF_64, **settings)
    with asking_for_flashinfer(T4, attention == "flashinfer"):
        assert divergence(model) < 2e-5
    assert_ran_with(caplog.text, "float16 with a float32 residual stream", f"attention: {attention}")


def test_awq_qwen2_with_an_fp8_cache_on_two_simulated_gpus(tmp_path, caplog, capsys):
    floats = save_tiny_model(tmp_path / "floats", "qwen2", dtype=torch.float16, **HEADS_OF_64)
    model = quantize_in_place(floats, tmp_path / "awq", "awq", group_size=32)
    with simulating(machine(*[replace(RTX_4090, capability=86)] * 2)):
        assert divergence(model, floats, kv_cache_dtype="fp8", **TWO_RANKS) < 0.04
    assert_ran_with(
        caplog.text + capsys.readouterr().err, "attention: triton", "products: triton", has_graphs=not HAS_GPU
    )


def test_qwen2_5_vl_in_bitsandbytes_and_half_on_two_simulated_2080_tis(tmp_path, caplog, capsys):
    model, floats = (save_tiny_vision_model(tmp_path / name, "qwen2_5_vl", dtype=torch.bfloat16) for name in "ab")
    tensors = load_file(Path(floats, "model.safetensors"))
    matrices = [
        name for name, tensor in tensors.items() if tensor.ndim == 2 and "embed" not in name and "head" not in name
    ]
    edit_tensors(floats, {name: to_nf4(FloatWeight(tensors[name])).dequantize().contiguous() for name in matrices})
    with simulating(machine(RTX_2080_TI, RTX_2080_TI)):
        arguments = {"quantization": "bitsandbytes", "dtype": "half", "mm_processor_kwargs": {"max_pixels": 12544}}
        assert divergence(model, floats, kind="qwen2_5_vl", **arguments, **TWO_RANKS) < 1e-4
    kernels = ("float16 with a float32 residual stream", " attention: nvrtc", "products: nvrtc")
    assert_ran_with(caplog.text + capsys.readouterr().err, *kernels, has_graphs=not HAS_GPU)
