import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from octavo.ops.cuda.triton_float8 import Float8Product
from octavo.ops.cuda.weight_arguments import multiplies_in_float8
from octavo.ops.interface import Projection
from tests.support.cuda import make_target
from tests.support.cuda_products import on_device, random_table
from tests.support.weight_forms import random_weight

pytestmark = [
    pytest.mark.usefixtures("target"),
    pytest.mark.skipif(make_target(capability=89).capability < 89, reason="needs a GPU with FP8"),
]


@pytest.mark.parametrize(
    ("form", "capability", "dtype", "inputs"),
    [
        ("float8, by row", 89, torch.float16, 2320),
        ("float8, by row", 90, torch.bfloat16, 256),
        ("float8, blocks", 90, torch.float16, 400),
    ],
)
def test_it_multiplies_what_torch_rounds_each_row_to(form, capability, dtype, inputs):
    target = make_target(dtype, capability)
    weight, bias = random_weight(form, 270, inputs), torch.randn(270)
    x = random_table(target, 131, inputs) * torch.logspace(-3, 2, 131).to(target.device, dtype)[:, None]
    x[5], x[6, 3] = 0, torch.nan
    result = Float8Product(target, on_device(target, Projection(weight, bias)))(x).float().cpu()
    x = x.float().cpu()
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448
    expected = ((x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales) @ weight.dequantize().T + bias
    assert not result[6].isfinite().any()
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1)
    # Rounding the activations costs 3e-2. A GPU's sums of FP8 products have about 14 bits.
    assert errors[torch.arange(131) != 6].max() < 8e-3


def test_the_weights_that_it_takes():
    weight = random_weight("float8, blocks", 8, 256)
    assert multiplies_in_float8(weight)
    others = [random_weight("int8", 8, 256), random_weight("float8, by row", 8, 3420)]
    others += [random_weight("float8, blocks", 8, 250, columns=256), weight.scaled(torch.ones(8))]
    halves = dataclasses.replace(weight.scales[0], values=torch.ones(8, 4), size=64)
    assert not any(map(multiplies_in_float8, [*others, dataclasses.replace(weight, scales=(halves,))]))
