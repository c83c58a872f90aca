"""Whole models with adapters, against Transformers on merged weights."""

from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from octavo import LLM, SamplingParams
from octavo.executor.batch import pack_batch
from octavo.lora.adapter import Adapter
from octavo.ops.interface import StepLimits
from octavo.scheduler.step import Chunk, StateSlots
from tests.models.test_families import save
from tests.models.test_shards import block_table, on_ranks
from tests.support import same_answer
from tests.support.logits import random_token_ids
from tests.support.low_rank import adapt, give_adapters, random_update
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import save_tiny_model

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
PROMPTS = [random_token_ids(length, seed=length) for length in (13, 7, 10)]
# Out of order, and not all, so that the last layer's rows are not the tokens.
OUTPUT_ROWS = [29, 12, 19, 3, 14, 21]


def load(model):
    return AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager", experts_implementation="eager")


@torch.no_grad()
def assert_step_matches_merged(model, oracle, size=1, tolerance=3e-4, **arguments):
    (first, merged_first), (second, merged_second) = adapt(oracle, 1), adapt(oracle, 2, only="attn")

    def logits(worker):
        model, ops, layout, group_count = worker.model, worker.ops, worker.plan.cache_layout, worker.plan.group_count
        chunks = [
            Chunk(index, 0, prompt, block_table(layout, [index]), True, layout.states and StateSlots(-1, index))
            for index, prompt in enumerate(PROMPTS)
        ]
        batch = pack_batch(chunks, OUTPUT_ROWS, 16, group_count)
        program = ops.step_program(lambda batch: model.head(model.forward(batch)), 0, StepLimits(3, 1, group_count))
        worker._adapters.select({0: first}, None, batch)
        worker._adapters.select({1: first, 0: second}, np.repeat(np.int32([1, -1, 0]), [13, 7, 10]), batch)
        return ops.to_tensor(program(batch)).cpu()

    pairs = zip((merged_first, oracle, merged_second), PROMPTS, strict=True)
    expected = torch.cat([merged(torch.tensor([prompt])).logits[0] for merged, prompt in pairs])[OUTPUT_ROWS]
    assert (expected[1] - oracle(torch.tensor(PROMPTS[:1])).logits[0, -1]).abs().max() > 0.5
    torch.testing.assert_close(on_ranks(size, model, logits, **LORA, **arguments), expected, atol=tolerance, rtol=0)


@torch.no_grad()
def assert_generates_as_merged(model, oracle, lengths=(29, 3, 14, 8, 21, 5), max_tokens=4, **arguments):
    """Three adapters and the base take turns in two slots."""
    choices = [adapt(oracle, 1), (None, oracle), adapt(oracle, 2, only="mlp"), adapt(oracle, 3, only="attn")]
    by_length = {length: choices[index % 4] for index, length in enumerate(lengths)}
    prompts = [random_token_ids(length, seed=length) for length in lengths]
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    with LLM(model, **{"kv_cache_dtype": "float32", "max_num_batched_tokens": 24, **LORA, **arguments}) as llm:
        give_adapters(llm, lambda prompt: by_length[len(prompt)][0])
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output], merged = result.outputs, by_length[len(prompt)][1]
        logits = merged(torch.tensor([prompt + list(output.token_ids)])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(1).max(1)
        assert list(output.token_ids) == best.indices.tolist()
        assert output.cumulative_logprob == pytest.approx(float(best.values.sum()), abs=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        "llama with biases",
        "gemma3",
        "phi3",
        "gpt2",
        "qwen3_moe with dense layers",
        "qwen3_5_text",
        "gemma4_unified_text",
        "lfm2",
    ],
)
@pytest.mark.slow
def test_families_whole_and_split(tmp_path, case):
    model = save(tmp_path, case)
    oracle = load(model)
    for size, backend in [(1, "cpu"), (2, "cpu"), (3, "reference")]:
        assert_step_matches_merged(model, oracle, size, backend=backend)


@pytest.mark.parametrize(("scheme", "backend"), [("awq", "reference"), ("fp8-dynamic", "cpu")])
def test_a_quantised_base_on_ranks(tmp_path, scheme, backend):
    source = save_tiny_model(tmp_path / "source", "qwen2", hidden_size=96, intermediate_size=160)
    oracle = save_quantized(source, tmp_path / "model", scheme, group_size=32)
    assert_step_matches_merged(tmp_path / "model", oracle, 2, backend=backend)


def test_more_adapters_than_slots(tiny_llama):
    assert_generates_as_merged(tiny_llama, load(tiny_llama), backend="cpu")


@pytest.mark.slow
def test_pipeline_stages(tiny_llama):
    assert_generates_as_merged(tiny_llama, load(tiny_llama), backend="cpu", pipeline_parallel_size=2)


def test_a_vision_models_decoder(tiny_vision_model):
    model = tiny_vision_model("qwen2_vl")
    assert_generates_as_merged(model, AutoModelForImageTextToText.from_pretrained(model), backend="cpu")


@pytest.mark.parametrize(("quantization", "dtype"), [(None, "float32"), ("int4", "bfloat16")])
def test_the_same_answer(tiny_llama, monkeypatch, quantization, dtype):
    oracle = load(tiny_llama)
    # The prompt that is checked has 250 tokens, and so takes the second.
    choices = [None, *(adapt(oracle, seed)[0] for seed in (1, 2))]

    def start(*arguments, **settings):
        return give_adapters(LLM(*arguments, **settings), lambda prompt: choices[len(prompt) % 3])

    monkeypatch.setattr(same_answer, "LLM", start)
    same_answer.assert_same_answer(tiny_llama, quantization=quantization, dtype=dtype, **LORA)


def test_an_adapter_that_does_not_fit_is_refused_and_its_slot_recovers(tiny_llama):
    good = adapt(load(tiny_llama), 1)[0]
    batch = pack_batch([Chunk(0, 0, PROMPTS[0], array("i", [0]), True)], [12], 16)

    def check(worker):
        program = worker.ops.step_program(worker.model.forward, 0, StepLimits(1, 1))

        def hidden(adapter):
            worker._adapters.select({0: adapter}, np.zeros(13, np.int32), batch)
            return worker.ops.to_tensor(program(batch))

        expected = hidden(good)
        for key, update, message in [
            ("1.mlp.up_proj", random_update(108, 72, 4), "107 by 72"),
            ("1.mlp.up_proj", random_update(107, 72, 17), "max_lora_rank"),
            ("1.mlp.fc1", random_update(107, 72, 4), "takes no adapters"),
        ]:
            with pytest.raises(ValueError, match=message):
                hidden(Adapter(b"bad", {key: update}))
            assert torch.equal(hidden(good), expected)
        # What a slot already holds is not loaded again.
        assert torch.equal(hidden(replace(good, updates={})), expected)
        return True

    assert on_ranks(1, tiny_llama, check, backend="cpu", **LORA)
