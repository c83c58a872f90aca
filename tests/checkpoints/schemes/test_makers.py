"""Each reader gives the very weights that the format's own library does."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from octavo.weights import rows
from octavo.weights.forms import FloatWeight
from tests.support.checkpoint_files import open_tensors

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    monkeypatch.setattr(rows.row_slices, "__defaults__", (1,))
    torch.manual_seed(0)


def read(folder, settings, tensors, shape):
    checkpoint = open_tensors(folder, settings, {f"layer.{name}": tensor for name, tensor in tensors.items()})
    weight = checkpoint.matrix("layer", *shape)
    checkpoint.finish()
    assert not isinstance(weight, FloatWeight)
    return weight


def assert_equal(weight, expected):
    torch.testing.assert_close(weight.dequantize(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "zero_point"),
    [
        ("awq", None),
        ("gptq-4-v1-symmetric", 8),
        ("gptq-4-v1-desc-act", None),
        ("gptq-4-v2-per-row", None),
        ("gptq-8-v1", None),
        ("gptq-8-v2-desc-act", None),
        ("compressed-tensors-actorder", None),
    ],
)
def test_recorded_unpackers(tmp_path, name, zero_point):
    path = FIXTURES / f"{name}.safetensors"
    tensors = {name.removeprefix("layer."): tensor for name, tensor in load_file(path).items()}
    expected = tensors.pop("expected")
    settings = json.loads(safe_open(path, "pt").metadata()["settings"])
    weight = read(tmp_path, settings, tensors, expected.shape)
    assert_equal(weight, expected)
    assert weight.scales[0].values.dtype == tensors.get("scales", tensors.get("weight_scale")).dtype
    assert (weight.input_order is not None) == ("act" in name)
    assert weight.zero_points == zero_point if zero_point else weight.zero_points.values.dtype == torch.uint8


@pytest.mark.parametrize(
    ("storage", "weights", "inputs"),
    [
        ("float", "FP8_DYNAMIC", 107),
        ("float", "FP8", 107),
        ("float", "FP8_BLOCK", 300),
        ("float", {"type": "float", "strategy": "group", "group_size": 32}, 96),
        ("int", "W8A8", 107),
        ("int", {"strategy": "channel", "symmetric": False}, 107),
        ("int", {"strategy": "tensor", "symmetric": False}, 107),
        ("int", "W4A8", 256),
        ("pack", "W4A16", 256),
        ("pack", "W4A16_ASYM", 256),
        ("pack", "W8A16", 256),
        ("pack", {"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}, 48),
        ("pack", {"num_bits": 4, "strategy": "channel", "symmetric": False}, 107),
        ("pack", {"num_bits": 8, "strategy": "channel", "symmetric": False}, 107),
        ("pack", {"num_bits": 4, "strategy": "tensor", "symmetric": False}, 107),
    ],
)
def test_compressed_tensors(tmp_path, storage, weights, inputs):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor

    if isinstance(weights, str):
        scheme = quantization.preset_name_to_scheme(weights, ["Linear"])
    else:
        scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    arguments, outputs = scheme.weights, 139
    shape = {"tensor": (1,), "channel": (outputs, 1), "block": (2, 3)}.get(arguments.strategy)
    shape = shape or (outputs, inputs // arguments.group_size)
    half = 2 ** (arguments.num_bits - 1)
    state = {"weight": torch.randn(outputs, inputs), "weight_scale": (torch.rand(shape) + 2) / half}
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-half, half, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(f"{storage}-quantized")
    tensors = compressor.compress(state, scheme)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=f"{storage}-quantized")
    weight = read(tmp_path, config.model_dump(mode="json"), tensors, (outputs, inputs))
    assert_equal(weight, compressor.decompress(tensors, scheme)["weight"])


@pytest.mark.parametrize(("block", "grid"), [((128, 128), (2, 3)), ((32, 64), (8, 6)), (None, ())])
def test_fp8(tmp_path, block, grid):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    tensors = {"weight": (torch.randn(256, 384) * 50).to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(grid)}
    settings = json.loads(FineGrainedFP8Config(weight_block_size=block).to_json_string(use_diff=False))
    assert_equal(read(tmp_path, settings, tensors, (256, 384)), Fp8Dequantize(None).convert(tensors)["weight"])


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("shape", "block_size", "storage"),
    [
        ((139, 192), 64, torch.uint8),
        ((24, 256), 128, torch.bfloat16),
        ((24, 96), 32, torch.float32),
        ((20, 3420), 64, torch.float16),
        ((21, 107), 64, torch.uint8),
        ((30, 24), 64, torch.uint8),
    ],
)
def test_bitsandbytes(tmp_path, kind, double, shape, block_size, storage):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from transformers import BitsAndBytesConfig

    values = torch.randn(shape) * torch.rand(shape[0], 1)
    codes, state = quantize_4bit(
        values, blocksize=block_size, quant_type=kind, compress_statistics=double, quant_storage=storage
    )
    tensors = {"weight": codes, **{f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}}
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double)
    weight = read(tmp_path, json.loads(config.to_json_string(use_diff=False)), tensors, shape)
    assert (weight.input_order is None) == (shape[1] % block_size == 0)
    # For an odd width, it would spend many seconds in torch.compile.
    with torch.compiler.set_stance("force_eager"):
        assert_equal(weight, dequantize_4bit(codes, state))
