"""MXFP4 and NVFP4 in safetensors, against Transformers' and compressed-tensors' own code."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from octavo.checkpoints.conversion import plan_conversion
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError
from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from tests.support.checkpoint_files import edit_tensors, find, open_tensors
from tests.support.cuts import assert_holds
from tests.support.fp4 import compress_fp4, fp4_scheme, mxfp4_stack
from tests.support.logits import (
    assert_matches_transformers,
    mean_kl,
    octavo_logprobs,
    random_token_ids,
    transformers_logprobs,
)
from tests.support.tiny_models import edit_json, save_family

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
PARTS = [(slice(None), slice(None)), (slice(3, 20), slice(64, 160)), (slice(30, 37), slice(7, 45))]


@pytest.fixture
def cpu():
    torch.manual_seed(0)
    return CpuOps(_native.usable_instruction_sets()[0], 1)


def compressed_settings(preset):
    group = json.loads(fp4_scheme(preset).model_dump_json()) | {"format": f"{preset[:5].lower()}-pack-quantized"}
    return {"quant_method": "compressed-tensors", "format": group["format"], "config_groups": {"group_0": group}}


def named(module, parts):
    return {f"{module}.{suffix}": part for suffix, part in parts.items()}


def assert_parts(cpu, checkpoint, module, expected, tolerance=0.0):
    for rows, columns in PARTS:
        weight = checkpoint.matrix(module, *expected.shape, rows=rows, columns=columns)
        assert_holds(cpu, weight, expected[rows, columns], tolerance)


@pytest.mark.parametrize(("preset", "inputs"), [("NVFP4", 208), ("NVFP4A16", 256), ("MXFP4", 224)])
def test_compressed_tensors(cpu, tmp_path, preset, inputs):
    original = torch.randn(37, inputs) * torch.rand(37, 1)
    parts, expected = compress_fp4(original, preset)
    assert (expected - original).norm() < 0.13 * original.norm()
    parts |= {"input_global_scale": torch.ones(1)} if preset == "NVFP4" else {}
    checkpoint = open_tensors(tmp_path, compressed_settings(preset), named("layer", parts))
    # It divides by the matrix's scale, and Octavo multiplies by the inverse.
    assert_parts(cpu, checkpoint, "layer", expected, 0 if preset == "MXFP4" else 5e-7)
    checkpoint.finish()


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"])
def test_modelopt(cpu, tmp_path, algorithm):
    from compressed_tensors.entrypoints.convert.converters import ModelOptNvfp4Converter

    parts, expected = compress_fp4(torch.randn(37, 208), "NVFP4")
    own = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], "input_scale": torch.tensor(0.1)}
    tensors = named("layer", own | {"weight_scale_2": 1 / parts["weight_global_scale"][0]})
    converted = ModelOptNvfp4Converter(targets=["layer"]).process(dict(tensors))
    for name, part in named("layer", parts).items():
        torch.testing.assert_close(converted[name].float().view(part.shape), part.float())

    settings = {"quant_method": "modelopt", "quant_algo": algorithm}
    if algorithm == "MIXED_PRECISION":
        layers = {"layer": {"quant_algo": "W4A16_NVFP4", "group_size": 16}, "other": {"quant_algo": "FP8"}}
        settings["quantized_layers"], codes = layers, torch.randn(37, 208).to(torch.float8_e4m3fn)
        tensors |= named("other", {"weight": codes, "weight_scale": torch.tensor(0.3)})
    checkpoint = open_tensors(tmp_path, settings, tensors)
    assert_parts(cpu, checkpoint, "layer", expected, 5e-7)
    if algorithm == "MIXED_PRECISION":
        assert_parts(cpu, checkpoint, "other", codes.float() * 0.3)
    checkpoint.finish()


@pytest.mark.parametrize(
    ("preset", "suffix", "damage", "message"),
    [
        ("MXFP4", "weight_scale", lambda part: part.fill_(255), "holds a value that is not finite"),
        ("MXFP4", "weight_packed", lambda part: part[:, 1:], r"has the shape \[4, 31\]"),
        ("NVFP4", "weight_scale", lambda part: part.fill_(torch.nan), "holds a value that is not finite"),
        ("NVFP4", "weight_scale", lambda part: part.half(), "holds torch.float16"),
        ("NVFP4", "weight_global_scale", lambda part: part * 0, "is zero"),
        ("NVFP4", "weight_global_scale", lambda part: part.repeat(2), r"has the shape \[2\]"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, preset, suffix, damage, message):
    parts, _ = compress_fp4(torch.randn(4, 64), preset)
    parts[suffix] = damage(parts[suffix])
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.* layer\.{suffix} {message}"):
        open_tensors(tmp_path, compressed_settings(preset), named("layer", parts)).matrix("layer", 4, 64).dequantize()


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({}, torch.float32),
        ({"quantization_config": MXFP4}, torch.bfloat16),
        ({"text_config": {"dtype": "float16"}}, torch.float16),
    ],
)
def test_a_config_without_a_dtype_of_its_own(tmp_path, config, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    assert plan_conversion(EngineArgs(str(tmp_path)), find(tmp_path)).dtype == dtype


@pytest.mark.slow
def test_gpt_oss_as_published(tmp_path):
    torch.manual_seed(0)
    expected = save_family(tmp_path / "floats", "gpt_oss", hidden_size=96, intermediate_size=160)
    model = shutil.copytree(expected, tmp_path / "mxfp4")
    for name, stack in load_file(model / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks, scales, floats = mxfp4_stack(*stack.mT.shape)
            edit_tensors(model, {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
            edit_tensors(expected, {name: floats})
    edit_json(model / "config.json", quantization_config=MXFP4)
    assert_matches_transformers(model, length=24, expected_model=expected, backend="reference", quantization="mxfp4")
    token_ids = random_token_ids(64)
    divergence = mean_kl(transformers_logprobs(expected, token_ids), octavo_logprobs(model, token_ids, backend="cpu"))
    assert divergence < 1e-5
