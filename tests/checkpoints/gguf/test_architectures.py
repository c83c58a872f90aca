import numpy as np
import pytest

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from tests.support.gguf_models import K_TYPES, LEGACY_TYPES, save_gguf, tiny_model
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)

EXACT = {"backend": "reference", "kv_cache_dtype": "float32", "length": 80, "tolerance": 2e-4}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24}
FAMILIES = {
    "mistral": {"sliding_window": None, "head_dim": 32},
    "mixtral": {"num_local_experts": 3},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": {**GEMMA, "num_hidden_layers": 7, "rope_local_base_freq": 500.0},
    "phi3": {"sliding_window": 24},
    "gpt2": {"n_inner": 160, "layer_norm_epsilon": 0.01},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def family_model(model_type, **settings):
    return tiny_model(model_type, **{**FAMILIES[model_type], **settings})


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.slow
def test_each_family_matches_transformers(path, model_type):
    expected = save_gguf(path, family_model(model_type), [*LEGACY_TYPES, "F16"])
    assert_matches_transformers(path, expected_model=expected, **EXACT)


def test_stacks_of_k_quants_on_the_cpu(path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4}
    expected, token_ids = save_gguf(path, family_model("qwen3_moe", **sizes), K_TYPES), random_token_ids(80)
    assert mean_kl(transformers_logprobs(expected, token_ids), octavo_logprobs(path, token_ids, backend="cpu")) < 0.001


def test_mixtral_with_a_tensor_for_each_expert(path):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            stack, kind = tensors.pop(name)
            tensors.update({name.replace("_exps", f".{expert}"): (data, kind) for expert, data in enumerate(stack)})

    expected = save_gguf(path, family_model("mixtral"), edit=unstack)
    assert_matches_transformers(path, expected_model=expected, **EXACT)


def test_a_stack_with_a_spare_expert_is_refused(path):
    def extend(tensors):
        stack, kind = tensors["blk.1.ffn_up_exps.weight"]
        tensors["blk.1.ffn_up_exps.weight"] = (np.concatenate([stack, stack[:1]]), kind)

    save_gguf(path, family_model("mixtral"), edit=extend)
    with pytest.raises(CheckpointError, match=r"ffn_up_exps\.weight has the shape \[4, 160, 96\].*\[3, 160, 96\]"):
        LLM(path)


def test_gemma3_scales_only_its_global_layers(path):
    model = family_model("gemma3_text", rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert model.config.rope_parameters["full_attention"]["factor"] == 8
    expected = save_gguf(path, model, keys={"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0})
    assert_matches_transformers(path, expected_model=expected, **EXACT)


@pytest.mark.parametrize(("model_type", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
@pytest.mark.slow
def test_the_27b_gemmas_scale_scores_by_their_width(path, model_type, layers):
    save_gguf(path, family_model(model_type, num_hidden_layers=layers), "F16")
    assert plan_model(EngineArgs(path)).source.config["query_pre_attn_scalar"] == 96 // 6


def test_phi3_longrope(path):
    factors = {"short": np.linspace(1, 2, 6, dtype=np.float32), "long": np.linspace(1, 9, 6, dtype=np.float32)}
    rope = {"rope_type": "longrope", "rope_theta": 10_000.0, "partial_rotary_factor": 0.75, "attention_factor": 1.4}
    rope |= {f"{name}_factor": values.tolist() for name, values in factors.items()}
    model = family_model("phi3", rope_parameters=rope, original_max_position_embeddings=64, sliding_window=None)
    keys = {
        "phi3.rope.dimension_count": 12,
        "phi3.rope.scaling.original_context_length": 64,
        "phi3.rope.scaling.attn_factor": 1.4,
        "phi3.attention.sliding_window": 0,
    }
    extra = {f"rope_factors_{name}.weight": (values, "F32") for name, values in factors.items()}
    expected = save_gguf(path, model, keys=keys, edit=lambda tensors: tensors.update(extra))
    assert_matches_transformers(path, expected_model=expected, **EXACT)
    assert_matches_transformers(path, expected_model=expected, **{**EXACT, "length": 60}, max_model_len=64)
