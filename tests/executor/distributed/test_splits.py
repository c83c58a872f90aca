"""Models split over real processes, against one rank."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.errors import ConfigurationError
from octavo.sampling_params import StructuredOutputsParams
from tests.support.image_prompts import greedy, image_prompt, noise
from tests.support.logits import random_token_ids
from tests.support.quantized_models import save_quantized
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.vision_models import image_question, save_tiny_vision_model

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
PROMPTS = [{"prompt_token_ids": random_token_ids(length, seed=length)} for length in (70, 5, 33)]
SIZES = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}


@cache
def answers(model, **arguments):
    """The logprobs of the prompts' tokens, and those of the tokens that follow."""
    with LLM(model, max_num_batched_tokens=48, kv_cache_dtype="float32", **arguments) as llm:
        results = llm.generate(PROMPTS, greedy(logprobs=0, prompt_logprobs=0), use_tqdm=False)
    parts = [[result.prompt_logprobs[1:] for result in results], [result.outputs[0].logprobs for result in results]]
    return [torch.tensor([one.logprob for own in part for at in own for one in at.values()]) for part in parts]


def assert_matches_one_rank(model, split):
    # Stages do the very same arithmetic, and tensor ranks add in another order.
    torch.testing.assert_close(answers(model, **split), answers(model), atol=0 if split == PIPELINE else 2e-4, rtol=0)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    source = save_tiny_model(folder / "source", "qwen2", **SIZES)

    @cache
    def save(scheme):
        save_quantized(source, folder / scheme, scheme, group_size=32, dequantized=False)
        return str(folder / scheme)

    return save


@pytest.mark.parametrize("split", [TENSOR, PIPELINE], ids=["tensor", "pipeline"])
class TestTwoRanks:
    @pytest.mark.slow
    def test_real_weights_with_nine_heads(self, smollm2, split):
        assert_matches_one_rank(smollm2, split)

    @pytest.mark.parametrize("scheme", ["awq", "gptq-int4-desc-act", "fp8-dynamic", "nf4-double"])
    @pytest.mark.slow
    def test_quantised(self, quantized, scheme, split):
        model = quantized(scheme)
        if split == PIPELINE or "fp8" in scheme:
            assert_matches_one_rank(model, split)
            return
        # The integer kernels round activations to 8 bits, and another order of sums can tip that. So the split must
        # be as near to the exact result as one rank is.
        exact, one, two = (answers(model, **own)[0] for own in ({"backend": "reference"}, {}, split))
        assert (two - exact).abs().mean() < 1.25 * (one - exact).abs().mean() < 0.1 * exact.std()

    @pytest.mark.slow
    def test_mixture_of_experts(self, tmp_path, split):
        assert_matches_one_rank(save_tiny_model(tmp_path, "mixtral", num_local_experts=4), split)


@pytest.mark.slow
def test_both_splits_with_images_grammars_and_processors(tiny_vision_model):
    seen = []

    def ban_even(token_ids, logits):
        seen.append(len(token_ids))
        return logits.index_fill(0, torch.arange(0, len(logits), 2), -torch.inf)

    prompts = [image_prompt("qwen2_vl", [noise(84, 56)]), "Hello", "Choose", "Draw"]
    params = [
        greedy(),
        greedy(logits_processors=[ban_even]),
        SamplingParams(temperature=0, logprobs=0, structured_outputs=StructuredOutputsParams(regex="(yes|no){3}")),
        SamplingParams(seed=5, max_tokens=8, logprobs=0, repetition_penalty=1.5),
    ]
    outputs = []
    for split in ({}, {**TENSOR, **PIPELINE}):
        with LLM(tiny_vision_model("qwen2_vl"), kv_cache_dtype="float32", max_num_batched_tokens=16, **split) as llm:
            outputs.append([result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)])
    for expected, output in zip(*outputs, strict=True):
        assert output.token_ids == expected.token_ids
        assert output.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
    assert seen == [*range(8)] * 2, "a processor runs in the caller's process"


@pytest.mark.slow
def test_a_vllm_script_with_no_main_guard(quantized, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""
from octavo import LLM, SamplingParams
llm = LLM(model={quantized("awq")!r}, gpu_memory_utilization=0.97, tensor_parallel_size=2, kv_cache_dtype="fp8",
          enforce_eager=True, enable_prefix_caching=True, num_scheduler_steps=8)
print(list(llm.generate("Hello", SamplingParams(temperature=0, max_tokens=5, ignore_eos=True))[0].outputs[0].token_ids))
"""
    )
    variables = {**os.environ, "VLLM_ATTENTION_BACKEND": "FLASHINFER", "VLLM_USE_FLASHINFER_SAMPLER": "1"}
    printed = subprocess.check_output([sys.executable, script], env=variables, text=True, timeout=180)
    with LLM(quantized("awq"), kv_cache_dtype="fp8") as llm:
        [result] = llm.generate("Hello", greedy(max_tokens=5), use_tqdm=False)
    assert json.loads(printed) == list(result.outputs[0].token_ids)


@pytest.mark.slow
def test_qwen2_5_vl_in_bitsandbytes_on_two_ranks(tmp_path):
    model = save_tiny_vision_model(tmp_path, "qwen2_5_vl", dtype=torch.bfloat16)
    question, other = (image_question(noise(168, 140, seed)) for seed in range(2))
    flags = "--quantization bitsandbytes --load-format bitsandbytes --tensor-parallel-size 2 --dtype half"
    with running_server(model, *flags.split()) as server:
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 10}
        extra_body = {"return_tokens_as_token_ids": True}
        [choice] = server.client.chat.completions.create(
            model=server.model, messages=question, extra_body=extra_body, **options
        ).choices
    served = {int(entry.token.split(":")[1]): entry.logprob for entry in choice.logprobs.content[0].top_logprobs}
    with LLM(model, quantization="bitsandbytes", dtype="half", max_logprobs=-1) as llm:
        results = llm.chat([question, other], greedy(max_tokens=1, logprobs=513), use_tqdm=False)
    error, error_for_another_image = (
        sum(abs(result.outputs[0].logprobs[0][token].logprob - logprob) for token, logprob in served.items()) / 10
        for result in results
    )
    assert len(choice.logprobs.content) == 4
    assert error < 0.1 < error_for_another_image / 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"tensor_parallel_size": 7}, "6 attention heads, too few for 7 ranks"),
        ({"pipeline_parallel_size": 3}, "2 layers, too few for 3 stages"),
        ({"model_impl": "transformers", **TENSOR}, "cannot be split"),
        ({"distributed_executor_backend": "uni", **TENSOR}, "Use mp or ray"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_any_process_starts(tiny_llama, monkeypatch, arguments, reason):
    monkeypatch.delattr("octavo.executor.distributed.executor.launch")
    with pytest.raises(ConfigurationError, match=reason):
        LLM(tiny_llama, **arguments)
