"""The same five set-ups at their real sizes, on the real GPUs' memory: what is chosen, and whether it fits."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from octavo import EngineArgs
from octavo.config.cache_size import GIB
from octavo.config.image_limits import most_image_tokens
from octavo.errors import ConfigurationError
from octavo.executor.footprint import measure_footprint
from octavo.executor.loading.memory import GpuBudget
from octavo.executor.loading.plan import plan_model
from tests.support import machines
from tests.support.machines import A100, RTX_2080_TI, RTX_4090, T4, machine

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
FLASHINFER = {"flashinfer_version": "0.7.8", "asked_attention": "FLASHINFER"}
GEMMA_2_2B = machines.GEMMA_2_9B | {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
GEMMA_2_2B |= {"num_attention_heads": 8, "num_key_value_heads": 4}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ_72B = machines.QWEN2_5_7B_AWQ | {"hidden_size": 8192, "intermediate_size": 29696, "num_hidden_layers": 80}
AWQ_72B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
# Of the towers of Qwen2-VL and Qwen2.5-VL.
TOWER_VALUES = 676e6


def stored_bytes(config, bits):
    """The layers have that many bits a weight, scales included, and all else has 16."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * config.get("head_dim", width // heads)
    layers = config["num_hidden_layers"] * width * (attention + 3 * config["intermediate_size"])
    vocabulary = config["vocab_size"] * width * (1 if config["model_type"] == "gemma2" else 2)
    return int(layers * bits / 8 + 2 * (vocabulary + TOWER_VALUES * ("vision_config" in config)))


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(environment, config, bits, **arguments):
        """The choice, and the longest sequence that the cache holds."""
        monkeypatch.setattr("octavo.executor.loading.plan.read_environment", lambda: environment)
        folder = machines.save_headers(tmp_path, config, stored_bytes(config, bits))
        Path(folder, "preprocessor_config.json").write_text(json.dumps({}))
        footprint = measure_footprint(plan_model(EngineArgs(folder, **arguments)))
        plan, total = footprint.plan, environment.gpus[0].memory_bytes
        taken = footprint.weight_bytes + step_bytes(plan, config)
        blocks = GpuBudget(total, total, None).estimate(plan, taken, footprint.cost).block_count
        return plan.choice, plan.cache_layout.longest_sequence(blocks, plan.wanted_length)

    return start


def step_bytes(plan, config):
    """Generously, what a profile run would find: an MLP's tables for the largest step or image, and the libraries'."""
    arguments = plan.arguments
    tables = plan.max_num_batched_tokens * (4 * config["intermediate_size"] + 8 * config["hidden_size"])
    if "vision_config" in config:
        tokens = most_image_tokens(arguments.limit_mm_per_prompt, arguments.mm_processor_kwargs, 28 * 28) or 16384
        tables = max(tables, 4 * tokens * 20 * 1280)
    return 2 * tables + GIB // 2


def first_kernels(choice):
    [attention] = {kernels[0] for kernels in choice.attention.values()}
    return attention, choice.products[0], choice.large_products[:1]


def test_qwen2_vl_7b_in_fp8_with_flashinfer_on_an_rtx_4090(start):
    arguments = {"mm_processor_kwargs": {"max_pixels": 1280 * 28 * 28}}
    choice, longest = start(machine(RTX_4090, **FLASHINFER), machines.QWEN2_VL_7B_FP8, 8.01, **arguments)
    assert first_kernels(choice) == ("flashinfer", "triton", ("float8",))
    assert (choice.dtype, choice.cache_dtype, longest) == (BF16, BF16, 32768)


def test_qwen2_5_7b_in_gptq_on_windows_with_12_gib(start):
    gpu = replace(RTX_4090, name="NVIDIA GeForce RTX 3060", capability=86, memory_bytes=12 * GIB)
    environment = machine(gpu, platform="win32", triton_version=None, has_nvcc=False)
    choice, longest = start(environment, machines.QWEN2_5_7B_AWQ | {"quantization_config": GPTQ}, 4.16)
    assert first_kernels(choice) == ("nvrtc", "nvrtc", ())
    assert (choice.dtype, choice.cache_dtype, longest) == (F16, F16, 32768)
    assert not any(note.is_warning for note in choice.notes)


def test_gemma_2_with_flashinfer_on_a_t4(start):
    environment = machine(T4, **FLASHINFER)
    choice, longest = start(environment, GEMMA_2_2B, 16)
    assert first_kernels(choice)[0] == "flashinfer"
    assert (choice.dtype, choice.residual_dtype, choice.cache_dtype, longest) == (F16, F32, F16, 8192)
    with pytest.raises(ConfigurationError, match="Quantise them"):
        start(environment, machines.GEMMA_2_9B, 16)
    choice, longest = start(environment, machines.GEMMA_2_9B, 16, quantization="int4")
    assert (first_kernels(choice)[:2], longest) == (("flashinfer", "nvrtc"), 8192)


def test_qwen2_5_72b_in_awq_with_an_fp8_cache_on_two_a100s(start):
    arguments = {"kv_cache_dtype": "fp8", "tensor_parallel_size": 2}
    choice, longest = start(machine(A100, A100), AWQ_72B, 4.16, **arguments)
    assert first_kernels(choice) == ("triton", "triton", ("nvrtc",))
    assert (choice.dtype, choice.cache_dtype, longest) == (F16, FP8, 32768)
    with pytest.raises(ConfigurationError, match="split them"):
        start(machine(A100), AWQ_72B, 4.16)


def test_qwen2_5_vl_7b_in_bitsandbytes_and_half_on_two_2080_tis(start):
    arguments = {"dtype": "half", "tensor_parallel_size": 2}
    choice, longest = start(machine(RTX_2080_TI, RTX_2080_TI), machines.QWEN2_5_VL_7B_NF4, 4.5, **arguments)
    assert first_kernels(choice) == ("nvrtc", "nvrtc", ())
    assert (choice.dtype, choice.residual_dtype, choice.cache_dtype, longest) == (F16, F32, F16, 32768)
    assert not any(note.is_warning for note in choice.notes)
