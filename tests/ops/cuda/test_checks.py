"""The checks at start-up reach what will run."""

from dataclasses import replace

import pytest
import torch

from octavo import EngineArgs
from octavo.ops.choice import ModelNeeds, choose
from octavo.ops.cuda.backend import CudaOps
from octavo.ops.cuda.checks import try_paged_attention
from octavo.ops.cuda.torch_attention import TorchAttention
from octavo.ops.interface import AttentionSpec, CacheSpec, Projection
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.cuda_products import on_device, random_table
from tests.support.machines import RTX_4090, machine
from tests.support.weight_forms import random_weight

triton_linear = pytest.importorskip("octavo.ops.cuda.triton_linear")


def open_ops(**changes):
    choice = choose(EngineArgs("m"), machine(RTX_4090, **changes), ModelNeeds([], [], torch.float16, True, False))
    target = make_target(torch.float16, 89)
    return target, CudaOps(target, choice, eager=True)


@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 72), (512, 4096), (14336, 4096)])
def test_the_trial_has_each_tile_split_and_whole(outputs, inputs, experts):
    target = replace(make_target(torch.float16), multiprocessor_count=132)
    product = triton_linear.TritonProduct(target, [on_device(target, Projection(random_weight("int4", 8, inputs)))])
    product._outputs = outputs

    def variants(counts):
        return {(plan.tile, plan.splits > 1) for plan in (product._plan(rows, experts) for rows in counts)}

    tried = product.rows_of_variants(experts, 1)
    assert variants(tried) == variants(range(1, 9000))
    assert len(tried) == len(variants(tried)) >= 4


def test_a_fault_in_one_tile_is_found(monkeypatch, caplog):
    multiply = triton_linear.TritonProduct.__call__
    monkeypatch.setattr(
        triton_linear.TritonProduct,
        "__call__",
        lambda product, x: multiply(product, x) * (2 if 32 < len(x) <= 64 else 1),
    )
    target, ops = open_ops(bindings_version=None)
    ops.linear([on_device(target, Projection(random_weight("int4", 8, 64)))])
    assert "products: torch replaces triton" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(make_target(capability=89).capability < 89, reason="needs a GPU with FP8")
@pytest.mark.parametrize(("form", "large"), [("float8, by row", "float8"), ("int4, zero points", "nvrtc")])
def test_many_tokens_take_fp8_or_cublas(nvrtc, form, large, monkeypatch):
    target, ops = open_ops()
    projection = on_device(target, Projection(random_weight(form, 16, 256)))
    layer, fused_rows = ops.linear([projection]), []
    assert f"products: triton, large products: {large}" in ops.description
    multiply = triton_linear.TritonProduct.__call__
    monkeypatch.setattr(
        triton_linear.TritonProduct, "__call__", lambda product, x: fused_rows.append(len(x)) or multiply(product, x)
    )
    for x in (random_table(target, rows, 256) for rows in (256, 257)):
        expected = ReferenceOps(target.device).linear([projection])(x.float())
        assert (layer(x) - expected).norm() < 0.04 * expected.norm()
    assert fused_rows == [256]


@pytest.mark.parametrize("window", [8, 1000, 4096])
def test_attention_that_forgets_its_window_is_found(target, window):
    spec, cache = AttentionSpec(2, 1, 16, 0.25, window), CacheSpec(torch.float16, 16)

    def check(actual):
        layers = TorchAttention(target, actual, cache), ReferenceOps(target.device).paged_attention(spec, cache)
        try_paged_attention(*layers, lambda batch: None, spec, cache, target.device, target.dtype)

    check(spec)
    with pytest.raises(ArithmeticError, match="off the reference's"):
        check(replace(spec, window=None))
