"""The command lines with which people serve quantised Qwen-VL checkpoints."""

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM
from tests.support.image_prompts import all_token_ids, greedy, largest_error, noise, reference_logprobs
from tests.support.logits import mean_kl
from tests.support.quantized_models import quantize_in_place
from tests.support.server import running_server
from tests.support.vision_models import image_question, save_tiny_vision_model

BITSANDBYTES = "--quantization bitsandbytes --load-format bitsandbytes --dtype half --trust-remote-code"
IMAGE = noise(168, 140)
VOCABULARY_SIZE = 513


def quantize(folder, kind, scheme, keep):
    """The quantised checkpoint, and one of floats with the values that it stands for."""
    floats = save_tiny_vision_model(folder / "floats", kind, dtype=torch.bfloat16)
    quantized = quantize_in_place(floats, folder / "quantized", scheme, keep=keep)
    stored = load_file(quantized / "model.safetensors")
    assert any("visual" in name and tensor.itemsize == 1 for name, tensor in stored.items()) == (keep is None)
    return quantized, floats


def ask(server, stream):
    """The answer's text and its tokens' logprobs."""
    reply = server.client.chat.completions.create(
        model=server.model, messages=image_question(IMAGE), max_tokens=8, temperature=0, logprobs=True, stream=stream
    )
    if not stream:
        return reply.choices[0].message.content, [entry.logprob for entry in reply.choices[0].logprobs.content]
    choices = [chunk.choices[0] for chunk in reply]
    assert choices[-1].finish_reason == "length"
    logprobs = [entry.logprob for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    return "".join(choice.delta.content or "" for choice in choices), logprobs


def answer_offline(model, **arguments):
    with LLM(str(model), max_logprobs=VOCABULARY_SIZE, **arguments) as llm:
        return llm.chat(image_question(IMAGE), greedy(logprobs=VOCABULARY_SIZE), use_tqdm=False)[0]


def assert_is_answer(served, result):
    output = result.outputs[0]
    logprobs = [position[token].logprob for token, position in zip(output.token_ids, output.logprobs, strict=True)]
    assert served == (output.text, pytest.approx(logprobs, abs=1e-6))


def assert_matches(floats, model, result):
    """The reference back end is exact. The native one rounds activations for its integer kernels."""
    exact = answer_offline(model, backend="reference", kv_cache_dtype="float32")
    assert largest_error(exact, reference_logprobs(floats, all_token_ids(exact), [IMAGE])) < 2e-4
    rows = [[position[token].logprob for token in range(VOCABULARY_SIZE)] for position in result.outputs[0].logprobs]
    expected = reference_logprobs(floats, all_token_ids(result), [IMAGE])[-1 - len(rows) : -1]
    divergence = mean_kl(expected, torch.tensor(rows))
    print(f"mean KL {divergence:.1e}")
    assert divergence < 0.01


@pytest.mark.slow
def test_qwen2_vl_in_fp8(tmp_path):
    model, floats = quantize(tmp_path, "qwen2_vl", "fp8-dynamic", keep="visual")
    with running_server(model, "--max-model-len", "3840") as server:
        served = ask(server, stream=False)
    result = answer_offline(model)
    assert_is_answer(served, result)
    assert_matches(floats, model, result)


@pytest.mark.slow
def test_qwen2_5_vl_in_bitsandbytes(tmp_path):
    model, floats = quantize(tmp_path, "qwen2_5_vl", "nf4-double", keep="visual")
    with running_server(model, *BITSANDBYTES.split()) as server:
        served = ask(server, stream=True)
    result = answer_offline(model, dtype="half")
    assert_is_answer(served, result)
    assert_matches(floats, model, result)


@pytest.mark.slow
def test_qwen2_5_vl_quantised_while_loading(tmp_path):
    model = save_tiny_vision_model(tmp_path, "qwen2_5_vl", dtype=torch.bfloat16)
    with running_server(model, *BITSANDBYTES.split()) as server:
        served = ask(server, stream=True)
    assert_is_answer(served, answer_offline(model, quantization="bitsandbytes", dtype="half"))


@pytest.mark.parametrize("scheme", ["nf4", "fp8-dynamic"])
@pytest.mark.slow
def test_a_quantised_tower(tmp_path, scheme):
    model, floats = quantize(tmp_path, "qwen2_5_vl", scheme, keep=None)
    assert_matches(floats, model, answer_offline(model))
