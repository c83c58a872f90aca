"""The newer towers with other back ends, weight forms, splits and config keys."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM
from octavo.errors import CheckpointError, InvalidRequestError
from tests.models.test_config_keys import sweep
from tests.support.checkpoint_files import edit_tensors
from tests.support.image_prompts import (
    all_token_ids,
    greedy,
    image_prompt,
    largest_error,
    load_reference,
    noise,
    reference_inputs,
    reference_logprobs,
    two_images,
)
from tests.support.quantized_models import save_quantized
from tests.support.same_answer import answers
from tests.support.vision_models import save_tiny_vision_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_unified"])
def test_the_cuda_back_end(tiny_vision_model, monkeypatch, kind):
    monkeypatch.setattr("octavo.ops.kernel_choice.GpuKernels._triton_obstacle", "Triton is not installed")
    model, images = tiny_vision_model(kind), two_images()
    settings = {"max_num_seqs": 2, "max_model_len": 256, "max_num_batched_tokens": 23, "num_gpu_blocks_override": 64}
    with LLM(model, backend="cuda", **settings) as llm:
        (result,) = llm.generate(image_prompt(kind, images), greedy(max_tokens=3), use_tqdm=False)
    assert largest_error(result, reference_logprobs(model, all_token_ids(result), images)) < 2e-4


def test_gemma_s_images_are_seen_whole_in_a_later_stage(tiny_vision_model):
    found, prompts = [], [image_prompt("gemma3", two_images()), "Hello"]
    for stages in (1, 2):
        with LLM(tiny_vision_model("gemma3"), pipeline_parallel_size=stages, max_num_batched_tokens=40) as llm:
            found.append(answers(llm, prompts, greedy())[1])
    assert found[0] == found[1]


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "gemma4"])
def test_a_quantised_tower(tiny_vision_model, tmp_path, kind):
    model, images, others = tiny_vision_model(kind), [noise(90, 70)], r"^(?!.*(visual\.blocks|vision_tower.*layers))"
    save_quantized(model, tmp_path / "fp8", "fp8-dynamic", keep=others, dequantized=False)
    stored = load_file(tmp_path / "fp8" / "model.safetensors")
    floats = {name: own.float() * stored[f"{name}_scale"] for name, own in stored.items() if f"{name}_scale" in stored}
    assert len(floats) >= 12
    edit_tensors(shutil.copytree(model, tmp_path / "floats"), floats)
    with LLM(str(tmp_path / "fp8"), num_threads=1) as llm:
        (result,) = llm.generate(image_prompt(kind, images), greedy(), use_tqdm=False)
    assert largest_error(result, reference_logprobs(tmp_path / "floats", all_token_ids(result), images)) < 2e-4


def test_no_key_of_qwen3_vl_s_config_is_passed_over(tmp_path):
    kind = "qwen3_vl_moe"
    folder, images = save_tiny_vision_model(tmp_path, kind), [noise(112, 56)]

    def run():
        with LLM(folder, num_threads=1) as llm:
            try:
                return llm.generate(image_prompt(kind, images, "A", "?"), greedy(max_tokens=1), use_tqdm=False)[0]
            except InvalidRequestError as error:
                raise CheckpointError(str(error)) from None

    first = run()
    inputs = reference_inputs(folder, load_reference(folder), first.prompt_token_ids, images)

    def theirs(model):
        return model(**inputs, use_cache=False).logits[0, -1].log_softmax(0).topk(10).values

    def ours():
        return torch.tensor([entry.logprob for entry in run().outputs[0].logprobs[0].values()]).topk(10).values

    with torch.no_grad():
        assert {"hidden_act", "rope_parameters"} <= sweep(folder, load_reference(folder), theirs, ours)
