"""Where settings come from, which are refused, and what else a quantised checkpoint may hold."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM
from octavo.checkpoints.repository import Folder
from octavo.checkpoints.safetensors_model import find_safetensors_model
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, ConfigurationError
from octavo.executor.loading.plan import plan_model
from octavo.weights.forms import FloatWeight
from tests.support.checkpoint_files import edit_tensors, find, open_tensors
from tests.support.logits import assert_matches_transformers
from tests.support.quantized_models import SCHEMES, save_quantized
from tests.support.tiny_models import edit_json

DOWN = "model.layers.0.mlp.down_proj"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


class RecordingFolder(Folder):
    def __init__(self, path):
        super().__init__(path)
        self.fetched = []

    def fetch(self, files):
        self.fetched += files
        return super().fetch(files)


def compressed(weights=None, **settings):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, **(weights or {})}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}, **settings}


def mixed_modelopt(*algorithms):
    layers = {f"layer{index}": {"quant_algo": name} for index, name in enumerate(algorithms)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def assert_runs(folder, expected):
    assert_matches_transformers(folder, length=24, expected_model=expected, backend="reference")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "aqlm"}, "'aqlm'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "modelopt and quant_algo='NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        (mixed_modelopt("NVFP4", "MXFP8"), "quant_algo='MXFP8'"),
        (mixed_modelopt("FP8", "FP8_PB_WO"), "must not mix fp8 and fp8_pb_wo"),
        ({"bits": 4, "group_size": 64}, "a scheme without a name"),
        ({**AWQ, "version": "GEMV"}, "awq and version='GEMV'"),
        ({**AWQ, "bits": 8}, "bits=8"),
        ({**AWQ, "backend": "llm-awq"}, "llm-awq"),
        ({**GPTQ, "bits": 2}, "bits=2"),
        ({**GPTQ, "bits": 3}, "gptq and bits=3 (it must be 4 or 8)"),
        ({**GPTQ, "bits": None}, "no bits"),
        ({**GPTQ, "group_size": 8}, "group_size=8"),
        ({**GPTQ, "group_size": "128"}, "it must be an integer"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({**GPTQ, "is_marlin_format": True}, "is_marlin_format"),
        ({**GPTQ, "pack_dtype": "int16"}, "pack_dtype"),
        ({**GPTQ, "dynamic": {"+:.*mlp": {"bits": 3}}}, "bits=3"),
        ({**GPTQ, "dynamic": {"(": {}}}, "invalid pattern '('"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "LLM.int8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size=[128]"),
        (compressed({"type": "float", "group_size": 32}, format="nvfp4-pack-quantized"), "group_size=32"),
        (
            compressed({"type": "float", "group_size": 32, "actorder": "group"}, format="mxfp4-pack-quantized"),
            "actorder",
        ),
        (compressed({"type": "float", "num_bits": 8}, format="mxfp8-quantized"), "mxfp8-quantized"),
        (compressed({"type": "float"}), "num_bits=4"),
        (compressed({"num_bits": 3}), "num_bits=3"),
        (compressed({"group_size": 8}), "group_size=8"),
        (compressed({"scale_dtype": "torch.uint8"}), "scale_dtype"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        (compressed(kv_cache_scheme={"type": "int", "num_bits": 8}), "kv_cache_scheme"),
        (compressed(ignore="lm_head"), "it must be a list"),
        (compressed(config_groups={"W4A16": ["Linear"]}), "it must be an object"),
    ],
)
def test_refused_before_weights_are_fetched(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (tmp_path / "model.safetensors").touch()
    repository = RecordingFolder(tmp_path)
    with pytest.raises(CheckpointError, match=re.escape(message) + ".*It supports awq.*gptq.*bitsandbytes"):
        find_safetensors_model(EngineArgs(str(tmp_path)), repository)
    assert set(repository.fetched) == {"config.json"}


@pytest.mark.parametrize(
    ("scheme", "name", "settings", "in_config"),
    [
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}, None),
        ("gptq-int8", "quantize_config.json", {"bits": 8, "group_size": 64, "desc_act": False}, None),
        (
            "gptq-int4-v2-per-row",
            "quantize_config.json",
            {"bits": 8, "checkpoint_format": "gptq_v2"},
            {"quant_method": "gptq", "bits": 4},
        ),
    ],
)
def test_settings_beside_the_config(qwen2, tmp_path, scheme, name, settings, in_config):
    expected = save_quantized(qwen2, tmp_path, scheme, group_size=64)
    edit_json(tmp_path / "config.json", quantization_config=in_config)
    (tmp_path / name).write_text(json.dumps(settings))
    repository = RecordingFolder(tmp_path)
    find_safetensors_model(EngineArgs(str(tmp_path)), repository)
    assert name in repository.fetched
    assert_runs(tmp_path, expected)


@pytest.mark.parametrize("scheme", ["awq", "gptq-int4", "fp8-dynamic", "w4a16", "fp8-block", "nf4"])
def test_a_float_tower_beside_a_quantised_text_model(tmp_path, scheme):
    """As in Qwen2-VL, whose skip lists name the tower otherwise than its files do."""
    tower, module = torch.randn(8, 20), "model.layers.0.mlp.up_proj"
    parts, dequantize = SCHEMES[scheme].quantize(module, torch.randn(16, 128), 128)
    tensors = {"visual.merger.weight": tower, **{f"{module}.{suffix}": part for suffix, part in parts.items()}}
    open_tensors(tmp_path, None, tensors)
    settings = SCHEMES[scheme].config(128, ["model.visual.merger"])
    for group in settings.get("config_groups", {}).values():
        group["targets"] = [r"re:model\.language_model\..*"]
    edit_json(tmp_path / "config.json", text_config={"quantization_config": settings})
    checkpoint = find(tmp_path).open_checkpoint()
    assert torch.equal(checkpoint.matrix("visual.merger", 8, 20).values, tower)
    assert torch.equal(checkpoint.matrix(module, 16, 128).dequantize(), dequantize())
    checkpoint.finish()


@pytest.mark.parametrize("zeros", [0x77, 0x88])
def test_qwen3_5s_gptq_settings_with_either_symmetric_zero_point(tmp_path, zeros):
    module = "model.language_model.layers.0.mlp.experts.0.up_proj"
    parts, dequantize = SCHEMES["gptq-int4"].quantize(module, torch.randn(16, 256), 128)
    parts["qzeros"] = torch.full((2, 8), zeros, dtype=torch.uint8).view(torch.int32)
    patterns = ["lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*"]
    settings = {**GPTQ, "sym": True, "desc_act": False, "modules_to_not_convert": []}
    settings["dynamic"] = {pattern: {} for pattern in patterns}
    checkpoint = open_tensors(tmp_path, settings, {f"{module}.{suffix}": part for suffix, part in parts.items()})
    assert torch.equal(checkpoint.matrix(module, 16, 256).dequantize(), dequantize())


def test_targets_have_the_priority_of_compressed_tensors(tmp_path):
    from compressed_tensors.utils.match import match_targets

    sizes = {"Linear": 16, "re:.*up": 32, "re:.*p": 64, "mlp.up": 128, "Embedding": 256}
    groups = {
        target: {"targets": [target], "weights": {"num_bits": 4, "group_size": size}} for target, size in sizes.items()
    }
    modules = dict.fromkeys(["mlp.up", "mlp.up2", "attention.query"], torch.nn.Linear(1, 1))
    modules["model.embed_tokens"] = torch.nn.Embedding(1, 1)
    expected = {name: sizes[match_targets(name, module, sizes)[0]] for name, module in modules.items()}
    tensors = {
        f"{name}.{suffix}": part
        for name, size in {**expected, "skipped": 64}.items()
        for suffix, part in SCHEMES["w4a16"].quantize(name, torch.randn(8, 256), size)[0].items()
    }
    checkpoint = open_tensors(tmp_path, compressed(config_groups=groups, ignore=["re:skip", "mlp"]), tensors)
    assert {name: checkpoint.matrix(name, 8, 256).scales[0].size for name in modules} == expected
    with pytest.raises(CheckpointError, match=r"skipped\.weight_packed is quantised in a way that the config does not"):
        checkpoint.matrix("skipped", 8, 256)


def test_older_compressed_tensors(qwen2, tmp_path):
    expected = save_quantized(qwen2, tmp_path, "w4a16")
    sparsity = {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}
    settings = compressed(sparsity_config=sparsity, transform_config={})
    edit_json(tmp_path / "config.json", remove=["quantization_config"], compression_config=settings)
    unset = {"weight_zero_point": torch.zeros(256, 3, dtype=torch.int8), "weight_g_idx": torch.full((384,), -1)}
    edit_tensors(tmp_path, {f"{DOWN}.{suffix}": tensor for suffix, tensor in unset.items()})
    assert_runs(tmp_path, expected)


@pytest.mark.parametrize("scheme", ["awq", "gptq-int4"])
def test_biases_of_zero_are_accepted(qwen2, tmp_path, scheme):
    expected = save_quantized(qwen2, tmp_path, scheme)
    edit_tensors(tmp_path, {f"{DOWN}.bias": torch.zeros(256, dtype=torch.float16)})
    assert_runs(tmp_path, expected)


@pytest.mark.parametrize(
    ("scheme", "flags"),
    [
        ("awq", ["awq", "awq_marlin"]),
        ("gptq-int4", ["gptq", "gptq_marlin"]),
        ("fp8-dynamic", ["compressed-tensors", "fp8"]),
        ("fbgemm-fp8", ["fbgemm_fp8"]),
        ("nf4", ["bitsandbytes"]),
    ],
)
def test_the_quantization_flag_may_name_the_scheme(qwen2, tmp_path, scheme, flags):
    save_quantized(qwen2, tmp_path, scheme, dequantized=False)
    for flag in flags:
        assert plan_model(EngineArgs(str(tmp_path), quantization=flag)).conversion.asked_scheme is None
    with pytest.raises(ConfigurationError, match="already quantised"):
        plan_model(EngineArgs(str(tmp_path), quantization="int4"))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, (1, 1)),
        ({"k_scale": 0.5, "v_scale": [0.25], "q_scale": 3.0}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"attn.k_scale": 0.5, "attn.v_scale": 2.0}, (0.5, 2)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, (0.5, 2)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, (0.5, 2)),
        ({"k_scale": [[0.5], [4.0]], "v_scale": -1.0}, (4, 1)),
    ],
)
def test_cache_scales(tmp_path, stored, expected):
    settings = compressed(config_groups={}, format="dense", kv_cache_scheme={"type": "float", "num_bits": 8})
    tensors = {f"attention.{name}": torch.tensor(value) for name, value in stored.items()}
    checkpoint = open_tensors(tmp_path, settings, {**tensors, "layer.weight": torch.ones(2, 2)})
    assert find(tmp_path).scheme is None
    assert isinstance(checkpoint.matrix("layer", 2, 2), FloatWeight)
    assert checkpoint.cache_scales("attention") == expected
    checkpoint.finish()


@pytest.mark.parametrize("scheme", ["awq", "gptq-int4-desc-act", "w4a16-asymmetric", "fp8-block", "w8a8", "nf4-double"])
def test_each_cut_or_missing_tensor_is_named(tmp_path, scheme):
    parts, _ = SCHEMES[scheme].quantize("layer", torch.randn(256, 384), 128)
    tensors, settings = {f"layer.{suffix}": part for suffix, part in parts.items()}, SCHEMES[scheme].config(128, [])
    for name, tensor in tensors.items():
        shapes = f"has the shape {list(tensor[1:].shape)}, but the config implies {list(tensor.shape)}"
        problem = "does not describe a matrix" if "quant_state" in name else shapes
        with pytest.raises(CheckpointError, match=r"model\.safetensors.*" + re.escape(f"{name} {problem}")):
            open_tensors(tmp_path, settings, {**tensors, name: tensor[1:]}).matrix("layer", 256, 384)
        if name != "layer.weight_shape":
            others = {other: tensor for other, tensor in tensors.items() if other != name}
            with pytest.raises(CheckpointError, match=rf"lack the tensor {name}\. "):
                open_tensors(tmp_path, settings, others).matrix("layer", 256, 384)


@pytest.mark.parametrize(
    ("scheme", "suffix", "corrupt", "message"),
    [
        ("awq", "qweight", lambda words: words.float(), "holds torch.float32, but the config implies torch.int32"),
        ("awq", "scales", lambda scales: scales.index_fill(1, torch.tensor(5), torch.nan), "not finite"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales / 0, "not finite"),
        ("fp8-block", "weight", lambda codes: codes.view(torch.float8_e5m2), "float8_e5m2"),
        ("gptq-int4", "g_idx", lambda groups: groups + 1, "into 3 groups of at most 128"),
        ("gptq-int4", "g_idx", lambda groups: groups * 0, "into 3 groups of at most 128"),
        ("gptq-int4", "bias", lambda _: torch.ones(256), "bias is not part of the model"),
        ("w4a16", "weight_zero_point", lambda _: torch.ones(256, 3), "weight_zero_point is not part of the model"),
        ("w4a16", "weight_shape", lambda shape: shape - 1, r"\[255, 383\].*\[256, 384\]"),
    ],
)
def test_damage_is_named(qwen2, tmp_path, scheme, suffix, corrupt, message):
    save_quantized(qwen2, tmp_path, scheme, dequantized=False)
    name = f"{DOWN}.{suffix}"
    edit_tensors(tmp_path, {name: corrupt(load_file(tmp_path / "model.safetensors").get(name))})
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{DOWN}.*{message}"):
        LLM(tmp_path, backend="reference")
