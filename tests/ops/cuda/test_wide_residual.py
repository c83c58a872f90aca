"""Models whose residual stream overflows float16, with weights scaled so that it does."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo.executor.loading import plan
from octavo.lora.adapter import LowRank
from octavo.ops.cuda.adapters import GpuAdapterRows, with_updates
from octavo.ops.cuda.products import make_product
from octavo.ops.interface import Projection
from tests.support.checkpoint_files import edit_tensors
from tests.support.cuda import HAS_GPU, make_target
from tests.support.cuda_products import on_device, random_table
from tests.support.divergence import divergence
from tests.support.machines import RTX_4090, T4, machine
from tests.support.simulated_gpus import simulating
from tests.support.tiny_models import GEMMA4_EXPERTS, save_family, save_tiny_model
from tests.support.vision_models import save_tiny_vision_model
from tests.support.weight_forms import random_weight

PYTORCH_ALONE = machine(T4, T4, bindings_version=None)
GEMMA = r"^(?!.*vision).*(o_proj|down_proj|post_attention_layernorm|post_feedforward_layernorm)\.weight"
# Only the last block, as in the real one.
TOWER = r"visual\.blocks\.2\.mlp\.down_proj\.weight"


def enlarge(folder, pattern):
    tensors = load_file(Path(folder, "model.safetensors"))
    changes = {name: tensor for name, tensor in tensors.items() if re.search(pattern, name)}
    # A matrix still fits float16, and its results do not.
    edit_tensors(folder, {name: tensor * (6e4 / tensor.abs().max()) for name, tensor in changes.items()})
    return folder


def save(folder, name):
    if name == "gemma2":
        return enlarge(save_tiny_model(folder, name, dtype=torch.bfloat16, head_dim=16), GEMMA), None
    if name == "gemma4 experts":
        return enlarge(save_family(folder, "gemma4_text", dtype=torch.bfloat16, **GEMMA4_EXPERTS), GEMMA), None
    model = save_tiny_vision_model(folder, name, dtype=torch.bfloat16)
    return enlarge(model, TOWER if name == "qwen2_5_vl" else GEMMA), name


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4 experts", "qwen2_5_vl"])
def test_plain_float16_overflows_and_the_default_on_a_t4_does_not(tmp_path, name, monkeypatch, caplog):
    (model, kind), needs = save(tmp_path, name), plan.model_needs
    with simulating(PYTORCH_ALONE):
        assert divergence(model, kind=kind) < 1e-4
        assert "float16 with a float32 residual stream" in caplog.text
        monkeypatch.setattr(
            plan, "model_needs", lambda *parts: replace(needs(*parts), overflows_only_in_residual=False)
        )
        with pytest.raises(AssertionError, match="not finite"):
            divergence(model, kind=kind, dtype="float16")


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
@pytest.mark.slow
def test_the_other_parts_of_gemma_4_take_it(tiny_vision_model, kind):
    with simulating(PYTORCH_ALONE):
        assert divergence(tiny_vision_model(kind), kind=kind, dtype="half") < 1e-4


@pytest.mark.slow
def test_in_triton_with_experts(tmp_path, caplog):
    with simulating(machine(RTX_4090, bindings_version=None)):
        assert divergence(save(tmp_path, "gemma4 experts")[0], dtype="half", enforce_eager=True) < 1e-4
    assert "experts: triton" in caplog.text
    assert "replaces" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="stages cannot share one GPU")
def test_it_passes_between_stages(tmp_path):
    with simulating(PYTORCH_ALONE):
        assert divergence(save(tmp_path, "gemma2")[0], pipeline_parallel_size=2) < 1e-4


@pytest.mark.parametrize("kernel", ["triton", "float8", "nvrtc", "torch"])
@pytest.mark.slow
def test_each_product_gives_float32_and_takes_an_adapter(target, nvrtc, kernel):
    target = replace(make_target(torch.float16, 89), has_wide_residual=True)
    if kernel == "float8" and target.capability < 89:
        pytest.skip("needs a GPU with FP8")
    weight, update = (
        random_weight("float8, by row", 16, 64),
        LowRank(torch.randn(2, 64).numpy() / 8, torch.randn(16, 2).numpy()),
    )
    weight.scales[0].values.mul_(1e3)
    rows = GpuAdapterRows(target, 1, 2)
    projection = replace(on_device(target, Projection(weight)), feeds_residual=True, updates=rows.updates(16, 64))
    projection.updates.load(0, update._replace(up=update.up * 1e3))
    layer = with_updates(make_product(kernel, target, projection), [projection])
    for count in (3, 40):
        x = random_table(target, count, 64) * 100
        rows.assign(torch.zeros(count, dtype=torch.int32).numpy())
        expected = x.float().cpu() @ (weight.dequantize() + 1e3 * torch.from_numpy(update.up @ update.down)).T
        assert expected.abs().max() > 65504
        assert (layer(x).cpu() - expected).norm() < (0.04 if kernel == "float8" else 1e-3) * expected.norm()
