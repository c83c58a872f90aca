import dataclasses

import pytest
import torch

from octavo.ops.cuda.products import make_product
from octavo.ops.interface import Projection
from octavo.ops.reference.backend import ReferenceOps
from octavo.weights.forms import Float8Weight, Groups
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, each_dtype, on_device, random_table
from tests.support.weight_forms import FORMS, random_weight

pytestmark = pytest.mark.usefixtures("target")


def check(target, weight, x, has_bias=True):
    projection = Projection(weight, torch.randn(weight.shape[0]) if has_bias else None)
    result = make_product("triton", target, on_device(target, projection))(x)
    assert_close(target, result, ReferenceOps().linear([projection])(x.float().cpu()))


@each_dtype
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form(form, dtype):
    target = make_target(dtype)
    check(target, random_weight(form, 45, 300, dtype), random_table(target, 5, 300))


@pytest.mark.parametrize("form", ["float", "int4", "int5", "int6", "int8", "nf4", "float8, blocks"])
@pytest.mark.parametrize("inputs", [7, 256])
def test_widths_under_a_tile_and_of_whole_tiles(form, inputs):
    target = make_target(torch.float16)
    check(target, random_weight(form, 3, inputs, target.dtype), random_table(target, 1, inputs), has_bias=False)


@pytest.mark.parametrize("form", ["float", "int5, two levels", "int8, by row", "nf4", "float8, by row"])
@pytest.mark.slow
def test_a_long_odd_width_is_split_and_gets_its_bias_once(form):
    target = make_target(torch.float16)
    check(target, random_weight(form, 33, 3420, target.dtype), random_table(target, 2, 3420))


@pytest.mark.parametrize(
    ("dtype", "rows"), [*((torch.float16, rows) for rows in (16, 17, 33, 65, 1100)), (torch.float32, 70)]
)
@pytest.mark.slow
def test_every_tile(dtype, rows):
    target = make_target(dtype)
    check(target, random_weight("int4, groups of 48", 130, 100), random_table(target, rows, 100))


@each_dtype
@pytest.mark.parametrize("capability", [80, 89])
def test_every_float8_code_is_exact(capability, dtype):
    target = make_target(dtype, capability)
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = codes.view(torch.float8_e4m3fn)[:, None]
    weight = Float8Weight(codes=codes, inputs=1, scales=(Groups(torch.ones(254, 1), 1),))
    result = make_product("triton", target, on_device(target, Projection(weight)))(random_table(target, 1, 1).fill_(1))
    assert torch.equal(result[0].float().cpu(), codes[:, 0].float())


def test_scales_too_small_for_float16():
    target, weight = make_target(torch.float16), random_weight("float8, blocks", 20, 256)
    scales = weight.scales[0].values.fill_(2.5e-6)
    assert scales.half()[0, 0] / scales[0, 0] > 1.001
    check(target, weight, random_table(target, 4, 256) * 1000, has_bias=False)


@each_dtype
@pytest.mark.parametrize("form", ["int4, zero points", "nf4"])
def test_input_order_with_padding_and_repeats(form, dtype):
    target = make_target(dtype)
    check(target, random_weight(form, 20, 90, columns=200), random_table(target, 6, 90))


def test_strided_activations_and_a_slice_of_a_weight(target):
    weight = random_weight("int5", 20, 32).select_rows(slice(3, 17))
    check(target, weight, random_table(target, 4, 50)[:, 3:35])


def test_a_value_that_is_not_finite_reaches_its_own_row_alone(target):
    x = random_table(target, 3, 40)
    x[1, 0] = torch.nan
    result = make_product("triton", target, on_device(target, Projection(random_weight("int4", 9, 40))))(x)
    assert result[1].isnan().all()
    assert result[::2].isfinite().all()


def test_no_rows_and_a_wrong_width(target):
    project = make_product("triton", target, on_device(target, Projection(random_weight("int4", 9, 40))))
    assert project(random_table(target, 0, 40)).shape == (0, 9)
    with pytest.raises(ValueError, match="rows of 40, and not of 41"):
        project(random_table(target, 1, 41))


def test_a_third_level_of_scales_is_refused(target):
    weight = random_weight("int4", 9, 40)
    with pytest.raises(NotImplementedError, match="at most 2 levels of scales"):
        make_product("triton", target, Projection(dataclasses.replace(weight, scales=weight.scales * 3)))
