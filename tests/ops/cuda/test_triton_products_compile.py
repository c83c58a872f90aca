"""The products, norms, activations, experts and recurrent layers compile for each GPU, within its shared memory."""

import pytest
import torch

from octavo.ops.cuda.products import make_product
from octavo.ops.cuda.triton_convolution import TritonConvolution
from octavo.ops.cuda.triton_delta_rule import TritonDeltaRule
from octavo.ops.cuda.triton_experts import TritonExperts
from octavo.ops.cuda.triton_router import triton_router
from octavo.ops.cuda.triton_rowwise import triton_add_norm, triton_gated_activation, triton_norm
from octavo.ops.interface import Batch, ClampedSwiglu, ConvolutionSpec, DeltaRuleSpec, Norm, Projection, RouterSpec
from tests.support.cuda import SHARED_MEMORY, make_target
from tests.support.triton_compile import compile_launches
from tests.support.weight_forms import random_weight

# Every way to read a code and every tile, with the forms that take the most shared memory on the largest.
PRODUCTS = [
    ("float", torch.bfloat16, 200, 1024),
    ("int8, every level", torch.bfloat16, 200, 1024),
    ("int4, zero points", torch.float16, 1, 1024),
    ("int3", torch.float16, 1, 1024),
    ("9 bits for 4", torch.bfloat16, 200, 1024),
    ("int5, two levels", torch.bfloat16, 32, 1024),
    ("int6, two levels", torch.float32, 1, 1024),
    ("nf4", torch.float16, 64, 3420),
    ("nf4", torch.float32, 200, 1024),
    ("float8, by row", torch.bfloat16, 16, 3420),
]


def launch_all(capability):
    """An input that is on the meta device has no values, so this also shows that no call waits for the GPU."""

    def table(target, rows, width):
        return torch.empty(rows, width, dtype=target.dtype, device="meta")

    for form, dtype, rows, inputs in PRODUCTS:
        target = make_target(dtype, capability)
        projection = Projection(random_weight(form, 128, inputs, dtype), torch.zeros(128))
        make_product("triton", target, projection)(table(target, rows, inputs))

    target = make_target(torch.bfloat16, capability)
    for form in ("float8, by row", "float8, blocks") if capability >= 89 else ():
        projection = Projection(random_weight(form, 256, 1024), torch.zeros(256))
        make_product("float8", target, projection)(table(target, 300, 1024))

    x = table(target, 3, 3420)
    triton_norm(target, Norm(torch.ones(3420), 1e-6, torch.ones(3420), centers=True))(x)
    triton_add_norm(target, Norm(torch.ones(3420), 1e-6))(x, x)
    for activation in "gelu", "gelu_tanh", ClampedSwiglu(1.702, 7):
        triton_gated_activation(target, activation)(x, x)

    expert = (Projection(random_weight("int4, zero points", 256, 256, columns=256)),) * 3
    TritonExperts(target, [expert] * 60, "silu")(
        table(target, 4, 256), *triton_router(target, RouterSpec(60, 4, True))(table(target, 4, 60))
    )
    grouped = RouterSpec(24, 2, True, "sigmoid", 1e-20, group_count=3, top_group_count=2)
    triton_router(target, grouped, torch.zeros(24), torch.ones(24))(table(target, 4, 24))

    # Qwen3.5's sizes.
    starts, uses = (torch.empty(count, dtype=torch.int32, device="meta") for count in (2, 4))
    batch, rule = Batch(*[starts] * 8, uses), DeltaRuleSpec(16, 32, 128, 128)
    x, convolution = table(target, 3, rule.qkv_width), ConvolutionSpec(rule.qkv_width, 4, "silu")
    TritonConvolution(target, convolution, torch.ones(rule.qkv_width, 4), None, 3)(x, batch=batch)
    TritonDeltaRule(target, rule, torch.ones(32), torch.ones(32), 3)(x, table(target, 3, 64), batch=batch)


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_every_kernel_compiles_within_shared_memory(capability):
    kernels = compile_launches("tests.ops.cuda.test_triton_products_compile:launch_all", capability)
    assert {kernel.name for kernel in kernels} == {
        *("multiply", "add_splits", "order_inputs", "_normalize", "_gate"),
        *("_choose_experts", "_sort_rows", "_sum_experts", "_convolve", "_delta_rule", "_keep_drafts"),
        *(("_quantize", "_multiply_float8") if capability >= 89 else ()),
    }
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[capability]
