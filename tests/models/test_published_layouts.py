"""Checkpoints as they are published: beside other parts, with stacked experts, in older configs and at real sizes."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from octavo.checkpoints.conversion import Conversion
from octavo.checkpoints.safetensors_model import SafetensorsCheckpoint
from octavo.checkpoints.tensor_files import TensorFiles
from octavo.config.arguments import EngineArgs
from octavo.config.rank import ParallelRank
from octavo.errors import CheckpointError
from octavo.executor.loading.plan import plan_model
from octavo.models.builder import LayerBuilder
from octavo.models.registry import describe_model
from octavo.ops.cpu import backend
from octavo.ops.cpu.packing import pack
from octavo.ops.interface import CacheSpec
from tests.support.checkpoint_files import edit_tensors, open_tensors
from tests.support.logits import assert_matches_transformers, load_worker
from tests.support.quantized_models import SCHEMES
from tests.support.tiny_models import (
    FULL,
    GEMMA4_EXPERTS,
    SLIDING,
    WHOLE_MODELS,
    edit_json,
    save_family,
    save_whole_model,
)

SHORT = {"length": 50, "tolerance": 1e-4}


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize("model_type", WHOLE_MODELS)
@pytest.mark.slow
def test_a_decoder_beside_towers(tmp_path, model_type):
    assert_matches_transformers(tmp_path, expected_model=save_whole_model(tmp_path, model_type), **SHORT)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "lfm2_moe", "lfm3", "granitemoe"])
@pytest.mark.slow
def test_the_names_that_transformers_has_in_memory(tmp_path, model_type):
    """Experts are stacked there, and some modules are renamed."""
    usual = set(tensors_of(save_family(tmp_path, model_type)))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    model.save_pretrained(tmp_path / "other", save_original_format=False)
    assert set(tensors_of(tmp_path / "other")) != usual
    assert_matches_transformers(tmp_path / "other", expected_model=model, skip_tokenizer_init=True, **SHORT)


@pytest.mark.parametrize("width", [36, 72], ids=["square gate and up", "square down"])
def test_the_layout_of_a_square_stack(tmp_path, width):
    assert_matches_transformers(save_family(tmp_path / "transposed", "gpt_oss", intermediate_size=width), **SHORT)
    assert_matches_transformers(save_family(tmp_path / "plain", "granitemoe", intermediate_size=width), **SHORT)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_stack_in_fp8_with_a_scale_for_each_block(tmp_path, is_transposed):
    generator, tensors, expected = torch.Generator().manual_seed(0), {}, {}
    for name, shape in {"gate_up_proj": (2, 64, 96), "down_proj": (2, 96, 32)}.items():
        codes = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        scales = torch.rand(2, shape[1] // 32, shape[2] // 32, generator=generator)
        expected[name] = codes.float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
        stored = {f"mlp.experts.{name}": codes, f"mlp.experts.{name}_scale_inv": scales}
        tensors |= {key: tensor.mT if is_transposed else tensor for key, tensor in stored.items()}
    checkpoint = open_tensors(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]}, tensors)
    assert torch.equal(
        checkpoint.matrix("mlp.experts.1.up_proj", 32, 96).dequantize(), expected["gate_up_proj"][1, 32:]
    )
    assert torch.equal(checkpoint.matrix("mlp.experts.1.down_proj", 96, 32).dequantize(), expected["down_proj"][1])
    checkpoint.finish()


@pytest.mark.parametrize("has_shape", [False, True])
def test_a_stack_of_packed_codes(tmp_path, has_shape):
    """As compressed-tensors' checkpoints of Gemma 4's expert model have them."""
    scheme, generator, tensors, expected = SCHEMES["w4a16"], torch.Generator().manual_seed(0), {}, {}
    for name, shape in {"gate_up_proj": (3, 64, 96), "down_proj": (3, 96, 32)}.items():
        parts = [scheme.quantize(name, expert, 32) for expert in torch.randn(shape, generator=generator)]
        expected[name] = parts[2][1]()
        stored = {key: torch.stack([own[f"weight_{key}"] for own, _ in parts]) for key in ("packed", "scale")}
        stored |= {"input_scale": torch.ones(3)} | ({"shape": torch.tensor(shape)} if has_shape else {})
        tensors |= {f"layer.experts.{name}_{key}": tensor for key, tensor in stored.items()}
    checkpoint = open_tensors(tmp_path, scheme.config(32, []), tensors)
    assert torch.equal(checkpoint.matrix("layer.experts.2.up_proj", 32, 96).dequantize(), expected["gate_up_proj"][32:])
    assert torch.equal(checkpoint.matrix("layer.experts.2.down_proj", 96, 32).dequantize(), expected["down_proj"])
    checkpoint.finish()


@pytest.mark.parametrize("factors", [[4.0], [2.0, 4.0]], ids=["one for the stack", "one for each expert"])
def test_a_stack_in_nvfp4(tmp_path, factors):
    stored = {
        # The codes 2 and 7 stand for 1 and 6.
        "packed": torch.full((2, 64, 16), 0x72, dtype=torch.uint8),
        "scale": torch.full((2, 64, 2), 2.0).to(torch.float8_e4m3fn),
        "global_scale": torch.tensor(factors),
    }
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}}
    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"0": group}}
    checkpoint = open_tensors(tmp_path, settings, {f"mlp.experts.gate_up_proj_{key}": stored[key] for key in stored})
    weight = checkpoint.matrix("mlp.experts.1.up_proj", 32, 32)
    assert torch.equal(weight.dequantize(), torch.tensor([0.5, 3.0]).repeat(32, 16))
    checkpoint.finish()


def test_gemma4s_experts_may_have_vllms_names(tmp_path):
    model, changes = save_family(tmp_path, "gemma4_text", **GEMMA4_EXPERTS), {}
    expected = AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    for name, stack in tensors_of(model).items():
        layer, is_stack, kind = name.partition(".experts.")
        if is_stack:
            names = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            changes[name] = None
            for index, expert in enumerate(stack):
                parts = zip(names, expert.chunk(len(names)), strict=True)
                changes |= {f"{layer}.moe.experts.{index}.{own}.weight": part for own, part in parts}
    assert changes
    edit_tensors(model, changes)
    assert_matches_transformers(model, expected_model=expected, **SHORT)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda stack: stack[:-1], "the config implies more experts"),
        (lambda stack: stack.repeat(2, 1, 1), "is not part of the model"),
        (lambda stack: stack[:, 1:].contiguous(), r"has experts of the shape \[71, 107\]"),
        (lambda stack: None, "lack the tensor"),
    ],
)
def test_a_stack_that_does_not_fit_is_named(tmp_path, change, words):
    model, name = save_family(tmp_path, "granitemoe"), "model.layers.1.block_sparse_moe.output_linear.weight"
    edit_tensors(model, {name: change(tensors_of(model)[name])})
    with pytest.raises(CheckpointError, match=words) as refusal:
        load_worker(model)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("model_type", "name"), [("qwen3_5_text", "mtp.fc.weight"), ("glm4_moe", "model.layers.2.eh_proj.weight")]
)
def test_the_model_alone_neither_reads_nor_counts_its_draft_head(tmp_path, model_type, name):
    model = save_family(tmp_path, model_type)
    before = plan_model(EngineArgs(model)).measure_weights()
    edit_tensors(model, {name: torch.ones(500, 500)})
    assert load_worker(model).plan.measure_weights() == pytest.approx(before, abs=1000)


def test_gemma4_may_keep_the_keys_values_and_cache_scales_of_layers_that_share(tmp_path):
    model = save_family(tmp_path, "gemma4_text")
    tensors = {name: tensor for name, tensor in tensors_of(model).items() if ".0.self_attn." in name}
    edit_tensors(model, {name.replace(".0.", ".2."): tensor for name, tensor in tensors.items()})
    edit_tensors(model, {f"model.layers.{i}.self_attn.{part}_scale": torch.ones(1) for i in range(4) for part in "kv"})
    assert_matches_transformers(model, **SHORT)


def test_a_fine_tune_of_qwen3_5_may_repeat_its_prefix(tmp_path):
    expected, changes = save_whole_model(tmp_path, "qwen3_5"), {}
    for name, tensor in tensors_of(tmp_path).items():
        nested = name.replace("language_model.", 3 * "language_model.").replace("visual.", "language_model.visual.")
        changes |= {name: None} | {nested: tensor}
    edit_tensors(tmp_path, changes)
    assert_matches_transformers(tmp_path, expected_model=expected, **SHORT)


@pytest.mark.parametrize("quantization", ["int4", "bitsandbytes"])
def test_the_memory_estimate_knows_that_a_vocabulary_is_quantised_less(tmp_path, monkeypatch, quantization):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "hidden_size_per_layer_input": 64, "head_dim": 32}
    model = save_family(tmp_path, "gemma4_text", **sizes, global_head_dim=32, vocab_size_per_layer_input=4000)
    matrices = []
    monkeypatch.setattr(backend, "pack", lambda *arguments: matrices.append(pack(*arguments)) or matrices[-1])
    plan = load_worker(model, quantization=quantization, backend="cpu").plan
    assert plan.measure_weights() == pytest.approx(sum(matrix.nbytes for matrix in matrices), rel=0.02)


def test_mistrals_own_layout_is_named(tmp_path):
    save_family(tmp_path, "ministral3")
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    with pytest.raises(CheckpointError, match=r"only Mistral's own layout \(consolidated"):
        plan_model(EngineArgs(str(tmp_path)))


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "truncate": False}
# The keys that Transformers saves now, and what published configs have in their place.
OLDER_KEYS = {
    "qwen3_next": (
        ["layer_types", "rope_parameters"],
        {"full_attention_interval": 2, "rope_theta": 300, "rope_scaling": None, "partial_rotary_factor": 0.5},
    ),
    "gemma4_unified_text": (["per_layer_config"], {"global_head_dim": 16, "num_global_key_value_heads": 1}),
    "gpt_oss": (["rope_parameters"], {"rope_theta": 300, "rope_scaling": YARN}),
    "lfm2": (
        ["layer_types", "rope_parameters", "intermediate_size", "tie_word_embeddings"],
        {"full_attn_idxs": [1], "rope_theta": 300, "block_ff_dim": 107, "tie_embedding": True},
    ),
    "granitemoehybrid": (["rope_parameters"], {"layer_types": ["attention"] * 2, "rope_theta": 300}),
    "smollm3": (["layer_types", "no_rope_layers", "rope_parameters"], {}),
}


@pytest.mark.parametrize("model_type", OLDER_KEYS)
@pytest.mark.slow
def test_an_older_config(tmp_path, model_type):
    (removed, added), model = OLDER_KEYS[model_type], save_family(tmp_path, model_type)
    edit_json(tmp_path / "config.json", removed, **added)
    assert_matches_transformers(model, **SHORT)


class ShapeFiles(TensorFiles):
    """A model's tensors, whose matrices have no values."""

    def __init__(self, model):
        tied = ["lm_head.weight"] * model.config.tie_word_embeddings
        self.tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
        self._paths, self._folder, self._unread = dict.fromkeys(self.tensors), None, set(self.tensors)
        self.stored_bytes = 0

    def load(self, name, index=None):
        self._unread.discard(name)
        tensor = self.tensors[name] if index is None else self.tensors[name][index]
        return tensor if tensor.ndim > 1 else torch.ones(tensor.shape)

    def locate(self, name, index=None):
        tensor = self.load(name, index)
        return SimpleNamespace(shape=tensor.shape, dtype=tensor.dtype, piece=lambda row, byte: None)

    def shape(self, name):
        return list(self.tensors[name].shape)


GEMMA4_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1, "use_double_wide_mlp": True}
GEMMA4_31B = {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16, "attention_k_eq_v": True}
# Transformers' defaults are the sizes of a published model, or near them. Layers and experts are fewer here.
REAL_SIZES = [
    ("qwen3_5_text", {}),
    ("qwen3_5_moe_text", {"num_experts": 8}),
    ("qwen3_next", {"num_experts": 10}),
    ("gemma4_text", {**GEMMA4_E2B, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}),
    ("gemma4_text", {**GEMMA4_31B, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0}),
    ("gpt_oss", {"num_local_experts": 4}),
    ("lfm2", {"full_attn_idxs": [2], "hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 6656}),
    ("lfm2_moe", {"num_experts": 4, "layer_types": ["conv", FULL] * 2}),
    ("lfm3", {}),
    ("ministral3", {}),
    ("glm4_moe", {"n_routed_experts": 8, "head_dim": 128}),
    ("smollm3", {}),
    ("qwen2_moe", {"num_experts": 4}),
]


@pytest.mark.parametrize(("model_type", "settings"), REAL_SIZES)
@pytest.mark.slow
def test_every_tensor_is_read_at_real_sizes(model_type, settings):
    config = AutoConfig.for_model(model_type, num_hidden_layers=4, **settings)
    with torch.device("meta"):
        checkpoint = SafetensorsCheckpoint(ShapeFiles(AutoModelForCausalLM.from_config(config)))
    conversion, cache = Conversion(torch.float32, None, None, None), CacheSpec(torch.float32, 16)
    builder = LayerBuilder(checkpoint, conversion, MagicMock(), cache, ParallelRank(), None, [0] * 4)
    describe_model(config.to_dict()).build(builder)
    checkpoint.finish()
