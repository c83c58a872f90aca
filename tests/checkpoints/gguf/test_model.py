import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo import LLM, SamplingParams
from octavo.config.arguments import EngineArgs
from octavo.executor.loading.plan import plan_model
from octavo.executor.startup import start_executors
from tests.support.gguf_models import K_TYPES, LEGACY_TYPES, save_gguf, tiny_model, tokenizer_keys
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.text import english_text
from tests.support.tiny_models import tiny_tokenizer

EXACT = {"backend": "reference", "kv_cache_dtype": "float32"}
TRAINED = {"original_max_position_embeddings": 128}


def wide_qwen2():
    return tiny_model("qwen2", hidden_size=256, intermediate_size=512, num_attention_heads=4)


def divergence(path, expected, token_ids, backend):
    return mean_kl(transformers_logprobs(expected, token_ids), octavo_logprobs(path, token_ids, backend=backend))


@pytest.fixture(scope="module")
def real_model(smollm2):
    return AutoModelForCausalLM.from_pretrained(smollm2), AutoTokenizer.from_pretrained(smollm2)


@pytest.mark.parametrize("type_name", LEGACY_TYPES)
@pytest.mark.slow
def test_smollm2_matches_transformers_on_the_same_weights(real_model, tmp_path, type_name):
    (model, tokenizer), path = real_model, tmp_path / "model.gguf"
    expected = save_gguf(path, model, type_name, tokenizer=tokenizer, keys={"tokenizer.ggml.pre": "smollm"})
    found = divergence(path, expected, tokenizer.encode(english_text())[:256], "cpu")
    path.unlink()
    print(f"mean KL {found:.2e}")
    assert found < 0.01


@pytest.mark.parametrize("types", [*K_TYPES, [*K_TYPES, *LEGACY_TYPES, "F32", "F16", "BF16"]], ids=str)
def test_k_quants_and_mixed_files_on_both_back_ends(tmp_path, types):
    path = tmp_path / "model.gguf"
    expected = save_gguf(path, wide_qwen2(), types)
    assert_matches_transformers(path, expected_model=expected, **EXACT)
    assert divergence(path, expected, random_token_ids(256), "cpu") < 0.01


def swap_nibbles(codes):
    return codes << 4 | codes >> 4


def shift_zero_point(codes):
    return np.minimum((codes & 15) + 1, 15) | np.minimum((codes >> 4) + 1, 15) << 4


@pytest.mark.parametrize("corrupt", [swap_nibbles, shift_zero_point])
@pytest.mark.parametrize(("type_name", "first_code"), [("Q4_0", 2), ("Q4_K", 16)])
def test_a_misread_file_would_fail(tmp_path, type_name, first_code, corrupt):
    def edit(tensors):
        for data, kind in tensors.values():
            if kind == type_name:
                blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
                blocks[:, first_code:] = corrupt(blocks[:, first_code:])

    expected = save_gguf(tmp_path / "model.gguf", wide_qwen2(), type_name, edit=edit)
    assert divergence(tmp_path / "model.gguf", expected, random_token_ids(256), "cpu") > 0.05


@pytest.mark.parametrize(
    "settings",
    [{"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}, {"head_dim": 32, "rms_norm_eps": 0.1}],
    ids=str,
)
def test_llama_layouts(tmp_path, settings):
    expected = save_gguf(tmp_path / "model.gguf", tiny_model(**settings), [*LEGACY_TYPES, "F16"])
    assert_matches_transformers(tmp_path / "model.gguf", expected_model=expected, **EXACT)


@pytest.mark.parametrize(
    ("scaling", "keys"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"scale_linear": 4.0}),
        ({"rope_type": "default"}, {"scaling.type": "none", "scaling.factor": 4.0}),
        (
            {"rope_type": "yarn", "factor": 16.0, "beta_fast": 4.0, **TRAINED},
            {
                "scaling.type": "yarn",
                "scaling.factor": 16.0,
                "scaling.original_context_length": 128,
                "scaling.yarn_beta_fast": 4.0,
            },
        ),
    ],
)
def test_rope_scaling_from_keys(tmp_path, scaling, keys):
    model = tiny_model(rope_parameters={"rope_theta": 5000.0, **scaling})
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    expected = save_gguf(tmp_path / "model.gguf", model, keys=keys)
    assert_matches_transformers(tmp_path / "model.gguf", expected_model=expected, **EXACT)


def test_llama3_scaling_from_a_tensor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
    model = tiny_model(rope_parameters={"rope_theta": 10_000.0, **scaling})
    divisors = (tiny_model().model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq).numpy()
    assert divisors.max() == 8
    path = tmp_path / "model.gguf"
    expected = save_gguf(path, model, edit=lambda tensors: tensors.update({"rope_freqs.weight": (divisors, "F32")}))
    assert_matches_transformers(path, expected_model=expected, **EXACT)


def test_a_file_in_parts_with_its_own_alignment(tmp_path):
    expected = save_gguf(tmp_path / "model.gguf", tiny_model(), split_max_tensors=8, small_first_shard=True)
    for name in (tmp_path, tmp_path / "model-00001-of-00004.gguf", tmp_path / "model-00003-of-00004.gguf"):
        assert_matches_transformers(name, expected_model=expected, length=40, **EXACT)
    save_gguf(tmp_path / "aligned.gguf", tiny_model(), keys={"general.alignment": 4096})
    assert_matches_transformers(tmp_path / "aligned.gguf", expected_model=expected, length=40, **EXACT)


def test_chat_end_tokens_and_sampling_come_from_the_file(tmp_path):
    keys = {
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.eom_token_id": 8,
        "tokenizer.ggml.add_bos_token": True,
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.1,
    }
    path, messages = tmp_path / "model.gguf", [{"role": "user", "content": "Hello"}]
    save_gguf(path, tiny_model(), keys=keys)
    # 2 is <|im_end|>, which no key names.
    assert start_executors(plan_model(EngineArgs(path)))[0].end_token_ids == {0, 2, 7, 8}
    expected = tiny_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with LLM(path, quantization="gguf", load_format="gguf", hf_overrides={"max_position_embeddings": 64}) as llm:
        defaults = llm.get_default_sampling_params()
        assert (defaults.temperature, defaults.top_k, defaults.repetition_penalty) == (0.7, 20, 1.1)
        (result,) = llm.chat(messages, SamplingParams(max_tokens=99, ignore_eos=True), use_tqdm=False)
        assert result.prompt_token_ids == expected
        assert len(expected) + len(result.outputs[0].token_ids) == 64
        tokenizer = llm.get_tokenizer()
        assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == expected
        assert tokenizer.encode("Hello") == [0, *tiny_tokenizer().encode("Hello")]
        assert llm.generate("Hello", use_tqdm=False)[0].prompt_token_ids == tokenizer.encode("Hello")


def test_another_tokenizer_replaces_one_that_cannot_be_built(tmp_path, tiny_llama):
    path = tmp_path / "model.gguf"
    save_gguf(path, tiny_model(), keys=tokenizer_keys(tiny_tokenizer(), pre="novel"))
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.pre is 'novel'.*llama-bpe.*pass --tokenizer"):
        LLM(path)
    with LLM(path, tokenizer=tiny_llama) as llm:
        assert llm.generate("Hello", use_tqdm=False)[0].prompt_token_ids == tiny_tokenizer().encode("Hello")


def test_a_quantised_file_asks_for_the_range_of_bfloat16(tmp_path):
    save_gguf(tmp_path / "model.gguf", tiny_model(), "Q8_0")
    assert plan_model(EngineArgs(tmp_path / "model.gguf")).conversion.dtype == torch.bfloat16


@pytest.mark.parametrize(("type_name", "dtype"), [("F32", torch.float32), ("BF16", torch.bfloat16)])
def test_a_file_of_floats_can_be_quantised_while_loading(tmp_path, type_name, dtype):
    path = tmp_path / "model.gguf"
    expected = save_gguf(path, tiny_model(), type_name)
    assert plan_model(EngineArgs(path)).conversion.dtype == dtype
    token_ids = random_token_ids(64)
    actual = octavo_logprobs(path, token_ids, quantization="int8", **EXACT)
    assert 1e-6 < mean_kl(transformers_logprobs(expected, token_ids), actual) < 0.01
