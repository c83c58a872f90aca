"""Real weights on a real GPU."""

import pytest

from octavo import LLM, SamplingParams
from tests.support.cuda import needs_gpu
from tests.support.logits import mean_kl, octavo_logprobs, transformers_logprobs
from tests.support.text import english_text

pytestmark = needs_gpu
SETTINGS = {"device": "cuda", "gpu_memory_utilization": 0.3, "max_model_len": 2048}


@pytest.fixture(scope="module")
def text_and_logprobs(smollm2):
    from transformers import AutoTokenizer

    token_ids = AutoTokenizer.from_pretrained(smollm2)(english_text())["input_ids"][:1000]
    return token_ids, transformers_logprobs(smollm2, token_ids)


@pytest.mark.parametrize("attention", ["TRITON_ATTN", "FLASHINFER", "TORCH_SDPA"])
@pytest.mark.parametrize(
    ("arguments", "limit"),
    [({"dtype": "float16"}, 1e-3), ({}, 1e-2), ({"kv_cache_dtype": "fp8"}, 5e-2), ({"quantization": "int8"}, 2e-2)],
)
def test_logprobs_match_transformers(smollm2, text_and_logprobs, attention, arguments, limit):
    token_ids, expected = text_and_logprobs
    actual = octavo_logprobs(smollm2, token_ids, decoded=40, attention_backend=attention, **SETTINGS, **arguments)
    assert mean_kl(expected, actual) < limit


def test_graphs_write_what_eager_steps_write_and_no_kernel_is_replaced(smollm2, capfd):
    prompts = [f"The number after {number} is" for number in range(11)]
    params = [SamplingParams(temperature=0, max_tokens=2 + 3 * index) for index in range(len(prompts))]
    texts = []
    for is_eager in (False, True):
        with LLM(smollm2, dtype="float32", enforce_eager=is_eager, **SETTINGS) as llm:
            texts.append([result.outputs[0].text for result in llm.generate(prompts, params)])
    assert texts[0] == texts[1]
    log = capfd.readouterr().err
    assert "failed its check" not in log
    assert "without CUDA graphs" not in log
