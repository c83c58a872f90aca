import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo import LLM
from octavo.errors import CheckpointError
from tests.support.logits import assert_matches_transformers
from tests.support.tiny_models import save_tiny_model

# The weights that share a scale, and the shape in which the scales are stored.
LAYOUTS = {
    "FP8": lambda rows, columns: ((rows, columns), ()),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda rows, columns: ((1, columns), (rows,)),
    "fp8_pb_wo": lambda rows, columns: ((128, 128), (rows // 128, 1, columns // 128, 1)),
}


def write_settings(folder, algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    content = {"producer": {"name": "modelopt"}, "quantization": settings}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))


@pytest.mark.parametrize("algorithm", LAYOUTS)
def test_fp8_runs_as_its_dequantised_weights_do(tmp_path, algorithm):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    expected = save_tiny_model(tmp_path / "expected", **sizes)
    model = shutil.copytree(expected, tmp_path / "model")
    floats = load_file(model / "model.safetensors")
    stored = dict(floats)
    for name in (name for name in stored.copy() if name.endswith("proj.weight")):
        (rows, columns), module = floats[name].shape, name.removesuffix(".weight")
        (height, width), shape = LAYOUTS[algorithm](rows, columns)
        tiles = floats[name].view(rows // height, height, columns // width, width)
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        codes = (tiles / scales).to(torch.float8_e4m3fn)
        floats[name], stored[name] = (codes.float() * scales).view(rows, columns), codes.view(rows, columns)
        stored |= {f"{module}.weight_scale": scales.view(shape), f"{module}.input_scale": torch.tensor(0.1)}
    stored |= {f"model.layers.0.self_attn.{part}_proj.{part}_scale": torch.tensor(0.5) for part in "kv"}
    save_file(stored, model / "model.safetensors")
    save_file(floats, f"{expected}/model.safetensors")
    write_settings(model, algorithm)
    assert_matches_transformers(model, length=30, expected_model=expected, quantization="modelopt")


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A16_AWQ", "MXFP8"])
def test_other_formats_are_refused_before_the_weights_are_opened(tiny_llama, tmp_path, algorithm):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_text("damaged")
    write_settings(tmp_path, algorithm)
    with pytest.raises(CheckpointError, match=f"modelopt and quant_algo='{algorithm}'"):
        LLM(str(tmp_path))
