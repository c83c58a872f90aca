"""The newer families' files, as today's converter writes them and as others do."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from octavo.lora.request import LoRARequest
from octavo.models.registry import describe_model
from tests.support.gguf_conversion import architecture_of, arrange_tensors, config_keys, extra_tensors, fuse
from tests.support.gguf_families import DECODERS, family_model, oracle
from tests.support.gguf_models import LEGACY_TYPES, save_gguf, tokenizer_keys
from tests.support.logits import assert_matches_transformers, random_token_ids
from tests.support.peft_adapters import SCORED, assert_matches, save_adapter
from tests.support.tiny_models import tiny_tokenizer

EXACT = {"backend": "reference", "kv_cache_dtype": "float32", "length": 50}
QUICK = ("qwen35", "gemma4-experts", "gpt-oss")
FILLER = (np.ones(8, np.float32), "F32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def check(path, case, types="Q8_0", keys=None, edit=None, **changes):
    """`keys` have no architecture's name, unless they are the tokenizer's or general ones."""
    model = family_model(case, **changes)
    expected = save_gguf(path, model, types, keys=with_prefix(model, keys or {}), edit=edit)
    assert_matches_transformers(path, expected_model=oracle(expected), tolerance=1e-4, **EXACT)


def with_prefix(model, keys):
    prefix = architecture_of(model.config)
    return {key if key.startswith(("tokenizer", "general")) else f"{prefix}.{key}": keys[key] for key in keys}


def rename(tensors, changes):
    for name in list(tensors):
        for old, new in changes.items():
            if old in name:
                tensors[name.replace(old, new)] = tensors.pop(name)


def join(parts, axis=0):
    return np.concatenate([data for data, _ in parts], axis), parts[0][1]


def split(tensors, fused, first, second, rows):
    for name in [name for name in tensors if fused in name]:
        data, kind = tensors.pop(name)
        tensors |= {name.replace(fused, first): (data[:rows], kind), name.replace(fused, second): (data[rows:], kind)}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in DECODERS]
)
def test_each_family_matches_transformers(path, case):
    check(path, case, [*LEGACY_TYPES, "F16", "MXFP4"])


def test_fused_projections_and_a_layer_that_drafts(path):
    def edit(tensors):
        fuse(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], join)
        fuse(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], lambda parts: join(parts, 1))
        tensors.update(dict.fromkeys(["blk.3.attn_norm.weight", "blk.3.nextn.enorm.weight"], FILLER))

    keys = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
    check(path, "qwen35moe", keys=keys, edit=edit)


def test_fused_rows_that_are_also_interleaved(path):
    def edit(tensors):
        fuse(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], join)

    check(path, "granite", edit=edit, attention_bias=True)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [{"full_attention_interval": 2}, {"attention.head_count_kv": [0, 2, 0]}])
def test_qwen35_from_older_converters_and_from_ollama(path, layers):
    def edit(tensors):
        split(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate", 2 * 3 * 24 + 6 * 16)
        split(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6)
        rename(tensors, {"ssm_dt.bias": "ssm_dt"})
        tensors.update(dict.fromkeys(["v.pos_embed.weight", "mtp.fc.weight"], FILLER))

    keys = {
        "attention.recurrent_layers": None,
        "rope.dimension_sections": [11, 11, 10],
        "tokenizer.ggml.pre": "default",
    }
    check(path, "qwen35", keys=keys | layers, edit=edit)


def test_qwen3next_with_the_one_projection_of_its_first_files(path):
    def edit(tensors):
        for layer in (0, 2):
            (qkv, kind), (z, _) = (tensors.pop(f"blk.{layer}.{name}.weight") for name in ("attn_qkv", "attn_gate"))
            groups = [part.reshape(3, -1, part.shape[1]) for part in (*np.split(qkv, [72, 144]), z)]
            tensors[f"blk.{layer}.ssm_in.weight"] = (np.concatenate(groups, 1).reshape(-1, z.shape[1]), kind)

    check(path, "qwen3next", edit=edit)


@pytest.mark.slow
def test_ollamas_gpt_oss(path):
    def edit(tensors):
        fuse(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"], join)
        rename(tensors, {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"})

    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    model = family_model("gpt-oss", rope_parameters=rope)
    stated = config_keys(model.config)
    left_out = ("scaling.type", "truncate", "original_context_length", "expert_feed_forward_length")
    keys = {key.replace("gpt-oss", "gptoss"): value for key, value in stated.items() if not key.endswith(left_out)}
    keys |= {**dict.fromkeys(stated), "general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    expected = save_gguf(path, model, keys=keys, edit=edit)
    assert_matches_transformers(path, expected_model=expected, tolerance=5e-5, **EXACT)


@pytest.mark.slow
def test_ollamas_lfm2(path):
    def edit(tensors):
        rename(tensors, {"token_embd_norm": "output_norm"})

    check(path, "lfm2", keys={"feed_forward_length": 240}, edit=edit)


@pytest.mark.slow
def test_ollamas_ministral(path):
    keys = dict.fromkeys(["rope.scaling.yarn_log_multiplier", "attention.temperature_scale"])
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.7, "rope.scaling_beta": 0.2}
    check(path, "mistral3", keys=keys)


@pytest.mark.slow
def test_gemma4_with_parted_experts_and_with_keys_in_the_layers_that_share_them(path):
    def part(tensors):
        for name in [name for name in tensors if "gate_up" in name]:
            data, kind = tensors.pop(name)
            halves = zip(("gate", "up"), np.split(data, 2, 1), strict=True)
            tensors.update({name.replace("gate_up", part): (half.copy(), kind) for part, half in halves})
        rename(tensors, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})

    def repeat(tensors):
        unused = [name for name in tensors if name.startswith(("blk.0.attn_k", "blk.0.attn_v"))]
        tensors.update({name.replace("blk.0", "blk.2"): tensors[name] for name in unused})

    check(path, "gemma4-experts", edit=part)
    check(path, "gemma4-small", edit=repeat)


@pytest.mark.slow
def test_an_adapter_follows_the_order_of_the_value_heads(path, tmp_path):
    base = save_gguf(path, family_model("qwen35"))
    # PEFT puts the adapter into `base`.
    request = LoRARequest("adapter", 1, save_adapter(tmp_path / "adapter", base))
    with LLM(path, backend="reference", kv_cache_dtype="float32", enable_lora=True) as llm:
        [result] = llm.generate(
            {"prompt_token_ids": random_token_ids(30)}, SCORED, lora_request=request, use_tqdm=False
        )
    assert_matches(result, base, 3e-4)


@pytest.mark.slow
def test_a_split_follows_the_order_of_the_value_heads(path):
    expected = save_gguf(path, family_model("qwen35"))
    with LLM(path, backend="reference", kv_cache_dtype="float32", tensor_parallel_size=2) as llm:
        [result] = llm.generate({"prompt_token_ids": random_token_ids(30)}, SCORED, use_tqdm=False)
    assert_matches(result, expected, 3e-4)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen35", "rope.dimension_sections", [1, 1, 1, 1]),
        ("qwen35", "rope.mrope_interleaved", False),
        ("qwen35", "ssm.inner_size", 97),
        ("qwen35", "attention.recurrent_layers", [True]),
        ("qwen35", "nextn_predict_layers", 3),
        ("qwen35moe", "expert_weights_norm", False),
        ("qwen35moe", "expert_feed_forward_length", [64, 32, 64]),
        ("gemma4-small", "attention.head_count_kv", [2, 2, 1, 2]),
        ("gemma4-small", "attention.sliding_window_pattern", [True, False, False, True]),
        ("gemma4-small", "feed_forward_length", [160, 320, 320, 320]),
        ("gemma4-small", "rope.dimension_count_swa", 8),
        ("gemma4-small", "rope.scaling.factor", 2.0),
        ("gemma4-small", "attention.causal", False),
        ("gpt-oss", "swiglu_clamp_exp", [5.0, 5.0]),
        ("gpt-oss", "rope.freq_base_swa", 500.0),
        ("glm4moe", "expert_gating_func", 1),
        ("granite", "rope.scaling.finetuned", False),
        ("lfm2", "attention.sliding_window", 8),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_config_cannot_say_is_refused_by_name(path, case, key, value):
    model = family_model(case)
    write_header(path, model, with_prefix(model, {key: value}))
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{re.escape(key)} is"):
        plan_model(EngineArgs(path))


def replacing(name, values):
    return lambda tensors: tensors.update({name: (np.asarray(values, np.float32), "F32")})


def keep_the_last_layer(tensors):
    for name in [name for name in tensors if name.startswith(("blk.0", "blk.1"))]:
        del tensors[name]


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("qwen35", replacing("blk.0.ssm_a", np.ones(6)), r"blk\.0\.ssm_a holds a value that no converter writes"),
        ("qwen35", replacing("blk.0.ssm_beta_alpha.weight", np.ones((14, 96))), r"alpha\.weight has.*\[12, 96\]"),
        ("qwen35", keep_the_last_layer, "holds only the layers that draft"),
        ("gemma4-small", replacing("rope_freqs.weight", np.arange(1, 17)), "is not a proportional rope"),
        ("gemma4-small", lambda tensors: tensors.pop("per_layer_token_embd.weight"), r"token_embd\.weight is missing"),
        ("granitemoe", replacing("blk.0.ffn_up_shexp.weight", np.ones((8, 96))), r"shexp\.weight is not part of"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(path, case, edit, message):
    keys = {"qwen35.nextn_predict_layers": 1} if edit is keep_the_last_layer else {}
    save_gguf(path, family_model(case), "F16", keys=keys, edit=edit)
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{message}"):
        LLM(path)


def write_header(path, model, keys=()):
    """The file ends after the one tensor that is read before the weights."""
    config, extra = model.config, extra_tensors(model.config)
    with torch.device(next(model.parameters()).device):
        tensors = extra | arrange_tensors(config, {name: values.data for name, values in model.named_parameters()})
    writer = gguf.GGUFWriter(path, architecture_of(config))
    for key, value in {**config_keys(config), **tokenizer_keys(tiny_tokenizer()), **dict(keys)}.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor_info(name, values.shape, np.dtype(np.float32), 4 * values.numel())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 32) + b"".join(values.numpy().tobytes() for values in extra.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_moe_text", {}),
        ("gemma4_text", {"num_kv_shared_layers": 18, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}),
        ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
        ("gpt_oss", {}),
        ("lfm3", {}),
        ("ministral3", {}),
        ("glm4_moe", {"head_dim": 128}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_at_the_published_sizes_the_header_describes_the_same_model_as_the_config(path, model_type, settings):
    config = AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    write_header(path, model)
    overrides = {"linear_cycles_key_heads": True} if "qwen" in model_type else {}
    expected = describe_model(json.loads(config.to_json_string(use_diff=False)) | overrides)
    assert repr(plan_model(EngineArgs(path)).spec) == repr(expected)
