"""The families with states, sinks, gates or shared caches, through the cuda back end."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import LLM, SamplingParams
from octavo.ops.cuda import triton_delta_rule
from octavo.ops.kernel_choice import GpuKernels
from tests.support import image_prompts
from tests.support.logits import random_token_ids
from tests.support.tiny_models import FULL, save_family

# The first is read in two chunks, and three sequences take the graph for four.
PROMPTS = [random_token_ids(length, seed=length) for length in (10, 1, 2)]
SETTINGS = {"backend": "cuda", "max_num_seqs": 4, "max_model_len": 32, "max_num_batched_tokens": 8}
# The interpreter's time goes by the count of programs.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "sliding_window": 4}
FEW_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DELTA_NET = {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL], "sliding_window": None}
DELTA_NET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
SMALLEST = {
    "qwen3_5_text": DELTA_NET,
    "gemma4_text": {},
    # Transformers 5.17 knows no other limit.
    "gpt_oss": {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 7.0},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": [FULL, "conv"], "num_experts": 3, "sliding_window": None}
    | FEW_EXPERTS,
}


def save(folder, model_type):
    return save_family(folder, model_type, **(FEW_HEADS | SMALLEST[model_type]))


def largest_error(folder, prompts=PROMPTS, **arguments):
    """Among the logprobs of the generated tokens, against Transformers in float32."""
    with LLM(folder, **{**SETTINGS, "num_gpu_blocks_override": 64, **arguments}) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + list(output.token_ids)]), use_cache=False).logits[0]
        rows = zip(logits[len(prompt) - 1 : -1].log_softmax(1), output.token_ids, output.logprobs, strict=True)
        errors += [abs(float(expected[token_id]) - ours[token_id].logprob) for expected, token_id, ours in rows]
    assert len(errors) == 4 * len(prompts)
    print(f"largest error {max(errors):.1e}")
    return max(errors)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(GpuKernels, "_triton_obstacle", "Triton is not installed")
    monkeypatch.setattr(GpuKernels, "_nvrtc_obstacle", "NVRTC is left out")


@pytest.mark.parametrize("model_type", SMALLEST)
@pytest.mark.slow
def test_in_triton_and_padded_graphs(tmp_path, model_type, replays, monkeypatch, caplog):
    # Each graph is recorded by its first step.
    monkeypatch.setattr("octavo.ops.cuda.backend.CudaOps.warm_up_sizes", lambda *_: ())
    assert largest_error(save(tmp_path, model_type)) < 2e-5
    assert 4 in replays
    assert "torch" not in next(line for line in caplog.messages if line.startswith("back end"))


@pytest.mark.parametrize("model_type", SMALLEST)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.1)])
def test_in_pytorch_and_16_bits(tmp_path, model_type, dtype, tolerance, without_triton, replays):
    assert largest_error(save(tmp_path, model_type), dtype=dtype) < tolerance
    assert not replays


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "gemma4_moe"])
@pytest.mark.slow
def test_images_in_pytorch(tiny_vision_model, kind, without_triton):
    model, images = tiny_vision_model(kind), [image_prompts.noise(56, 56)]
    with LLM(model, backend="cuda", max_num_seqs=1, max_model_len=256, num_gpu_blocks_override=64) as llm:
        [result] = llm.generate(image_prompts.image_prompt(kind, images), image_prompts.greedy(), use_tqdm=False)
    expected = image_prompts.reference_logprobs(model, image_prompts.all_token_ids(result), images)
    assert image_prompts.largest_error(result, expected) < 1e-4


@pytest.mark.slow
def test_a_delta_rule_that_fails_its_check_leaves_no_graphs(tmp_path, replays, monkeypatch, caplog):
    monkeypatch.setattr(triton_delta_rule.TritonDeltaRule, "__call__", lambda layer, qkv, gates, batch: gates)
    assert largest_error(save(tmp_path, "qwen3_5_text"), PROMPTS[2:]) < 2e-5
    assert "delta rule: torch replaces triton" in caplog.text
    assert not replays
