"""A bfloat16 model whose keys or values lie far outside the range of float16."""

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, SamplingParams
from tests.support.checkpoint_files import edit_tensors
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.tiny_models import save_tiny_model


def save_rescaled(folder, exponent):
    """The queries and the output projection make up for the factor, so the model computes the same."""
    model = save_tiny_model(folder, dtype=torch.bfloat16)
    signs = {"q_proj": -1, "k_proj": 1, "v_proj": 1, "o_proj": -1}
    tensors = load_file(f"{model}/model.safetensors")
    edit_tensors(model, {n: t * 2.0 ** (exponent * signs.get(n.split(".")[-2], 0)) for n, t in tensors.items()})
    return model


@pytest.fixture(scope="module", params=[24, -24], ids=["large", "small"])
def model(request, tmp_path_factory):
    return save_rescaled(tmp_path_factory.mktemp("rescaled"), request.param)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.slow
def test_it_matches_transformers(model, backend):
    # That is what float16's rounding costs without the factor too.
    assert_matches_transformers(model, length=100, tolerance=0.02, backend=backend)


def test_it_can_be_quantised(model):
    token_ids = random_token_ids(100)
    assert (
        mean_kl(transformers_logprobs(model, token_ids), octavo_logprobs(model, token_ids, quantization="int8")) < 0.01
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("attention", ["TRITON_ATTN", "TORCH_SDPA"])
def test_a_gpu_whose_cache_overflows_fails_the_request(tmp_path, attention):
    pytest.importorskip("triton")
    settings = {"kv_cache_dtype": "float16", "max_model_len": 32, "max_num_seqs": 1, "enforce_eager": True}
    with LLM(save_rescaled(tmp_path, 24), backend="cuda", attention_backend=attention, **settings) as llm:
        [output] = llm.generate("Once", SamplingParams(max_tokens=1))
    assert output.outputs[0].finish_reason == "error"
    assert "too large for their type" in output.outputs[0].stop_reason
