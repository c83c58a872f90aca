"""Whole models through the cuda back end: on a GPU if there is one, and else under Triton's interpreter."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, SamplingParams
from octavo.config.cache_size import GIB
from octavo.errors import ConfigurationError
from octavo.ops.cuda import triton_attention, triton_linear
from octavo.ops.cuda.backend import CudaOps
from octavo.ops.cuda.torch_cache import TorchCache
from octavo.ops.kernel_choice import GpuKernels
from octavo.scheduler.cache.block_pool import BlockPool
from tests.support.fake_flashinfer import fake_flashinfer
from tests.support.image_prompts import all_token_ids, greedy, image_prompt, largest_error, noise, reference_logprobs
from tests.support.logits import assert_matches_transformers, random_token_ids
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import save_tiny_model

SETTINGS = {"backend": "cuda", "dtype": "float32", "max_num_seqs": 4, "max_model_len": 64}
SMALL = {**SETTINGS, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 24}
PROMPTS = [random_token_ids(length, seed=length) for length in (29, 3, 14)]
STEPS = 4


def assert_generates_as_transformers(model, oracle=None, tolerance=2e-3, **arguments):
    oracle = oracle or AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with LLM(model, **{**SMALL, **arguments}) as llm:
        params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=0)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], params, use_tqdm=False)
    for prompt, result in zip(PROMPTS, results, strict=True):
        [output] = result.outputs
        assert (len(output.token_ids), output.finish_reason) == (STEPS, "length")
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + list(output.token_ids)])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(1).max(1)
        assert list(output.token_ids) == best.indices.tolist()
        assert output.cumulative_logprob == pytest.approx(float(best.values.sum()), abs=tolerance)


@pytest.fixture(scope="module")
def awq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    source = save_tiny_model(folder / "source", "qwen2", hidden_size=96, intermediate_size=160)
    return str(folder / "awq"), save_quantized(source, folder / "awq", "awq", group_size=32)


@pytest.mark.slow
def test_llama_decodes_through_padded_graphs(tiny_llama, replays, caplog):
    assert_generates_as_transformers(tiny_llama)
    assert 4 in replays, "three sequences take the graph for four"
    assert "attention: triton" in caplog.text
    assert "replaces" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.slow
def test_gemma2(tmp_path, caplog):
    settings = {"head_dim": 32, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}
    assert_generates_as_transformers(save_tiny_model(tmp_path, "gemma2", **settings))
    assert "replaces" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.slow
def test_gemma2_through_flashinfer(tmp_path, replays, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "1")
    settings = {"head_dim": 64, "sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64}
    with fake_flashinfer() as calls:
        monkeypatch.setattr("octavo.ops.kernel_choice.flashinfer_obstacle", lambda *arguments: None)
        model = save_tiny_model(tmp_path, "gemma2", **settings)
        assert_generates_as_transformers(model, tolerance=0.03, dtype="float16")
    assert calls["prefill"] and calls["graph"]
    assert "attention: flashinfer" in caplog.text
    assert "replaces" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("attention", ["TRITON_ATTN", "FLASHINFER", "TORCH_SDPA"])
@pytest.mark.slow
def test_cache_groups_never_read_a_block_that_a_window_has_left(tmp_path, replays, monkeypatch, caplog, attention):
    def allocate_nans(cache, block_count):
        allocate(cache, block_count)
        cache._bytes.fill_(255)

    def keep_block_zero(pool, block_count):
        """It stands in the tables for the freed blocks."""
        create(pool, block_count)
        pool.allocate(1)

    allocate, create = TorchCache.allocate, BlockPool.__init__
    monkeypatch.setattr(TorchCache, "allocate", allocate_nans)
    monkeypatch.setattr(BlockPool, "__init__", keep_block_zero)
    monkeypatch.setattr("octavo.ops.kernel_choice.flashinfer_obstacle", lambda *arguments: None)
    settings = {"head_dim": 64, "sliding_window": 8, "query_pre_attn_scalar": 64, "num_attention_heads": 2}
    model = save_tiny_model(tmp_path, "gemma2", **settings)
    with fake_flashinfer() if attention == "FLASHINFER" else nullcontext():
        assert_generates_as_transformers(model, tolerance=0.03, dtype="float16", attention_backend=attention)
    assert (4 in replays) == (attention != "TORCH_SDPA")
    assert "replaces" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.slow
def test_awq_qwen2(awq, caplog):
    assert_generates_as_transformers(*awq)
    assert "products: triton" in caplog.text
    assert "replaces" not in caplog.text and "without CUDA graphs" not in caplog.text


@pytest.mark.slow
def test_mixture_of_experts(tmp_path, caplog):
    assert_generates_as_transformers(save_tiny_model(tmp_path, "mixtral", num_local_experts=3, num_hidden_layers=1))
    assert "experts: triton" in caplog.text


@pytest.mark.slow
def test_qwen2_5_vl_with_its_tower_and_three_position_axes(tiny_vision_model, replays, caplog):
    model, images = tiny_vision_model("qwen2_5_vl"), [noise(84, 56)]
    with LLM(model, **{**SMALL, "max_num_seqs": 1}) as llm:
        [result] = llm.generate(image_prompt("qwen2_5_vl", images), greedy(max_tokens=3), use_tqdm=False)
    assert largest_error(result, reference_logprobs(model, all_token_ids(result), images)) < 1e-3
    assert replays
    assert "tower attention: triton" in caplog.text


def test_the_fallback_in_16_bits(tmp_path):
    model = save_tiny_model(tmp_path, "olmo2", num_hidden_layers=1)
    arguments = {**SMALL, "dtype": "float16", "attention_backend": "TORCH_SDPA"}
    assert_matches_transformers(model, length=20, tolerance=0.05, **arguments)


def test_kernels_that_raise_or_disagree_are_replaced(awq, monkeypatch, replays, caplog):
    def refuse(*arguments):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(GpuKernels, "_nvrtc_obstacle", "NVRTC is left out")
    multiply = triton_linear.TritonProduct.__call__
    monkeypatch.setattr(triton_attention.TritonAttention, "__call__", refuse)
    monkeypatch.setattr(triton_linear.TritonProduct, "__call__", lambda *parts: multiply(*parts) * 1.01)
    assert_generates_as_transformers(*awq)
    assert "replaces triton, which failed its check (RuntimeError: out of shared memory)" in caplog.text
    assert caplog.text.count("products: torch replaces triton") == 1
    assert not replays, "PyTorch's attention cannot be recorded"


@pytest.mark.slow
def test_a_graph_that_cannot_be_recorded_leaves_eager_steps(tiny_llama, monkeypatch, caplog):
    class Recorder:
        def record(self, run):
            raise RuntimeError("capture was invalidated")

    monkeypatch.setattr(CudaOps, "_new_recorder", lambda ops: Recorder())
    assert_generates_as_transformers(tiny_llama)
    assert caplog.text.count("without CUDA graphs") == 1


def test_the_cache_takes_what_the_largest_step_leaves(tiny_llama, monkeypatch):
    free = [4 * GIB]
    sample = CudaOps.sample

    def sample_and_take_memory(ops, logits, sample_requests):
        free[0] = 4 * GIB - (GIB // 2 - 2**20) * len(sample_requests) // 4
        return sample(ops, logits, sample_requests)

    monkeypatch.setattr(CudaOps, "gpu_memory", lambda ops: (free[0], 4 * GIB))
    monkeypatch.setattr(CudaOps, "sample", sample_and_take_memory)
    settings = {**SETTINGS, "attention_backend": "TORCH_SDPA", "enforce_eager": True}
    with LLM(tiny_llama, gpu_memory_utilization=0.25, **settings) as llm:
        # A quarter of the GPU, less the step and the reserve, is 1 MiB. A block has two layers of two heads of 12.
        assert llm.llm_engine.cache_config.num_gpu_blocks == 2**20 // (2 * 2 * 2 * 12 * 16 * 4)
    with pytest.raises(ConfigurationError, match=r"The weights need .* raise --gpu-memory-utilization"):
        LLM(tiny_llama, gpu_memory_utilization=0.1, **settings)
