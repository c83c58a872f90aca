import pytest
import torch

pytest.importorskip("cuda.bindings")

from octavo.ops.cuda import widening
from octavo.ops.cuda.nvrtc_linear import NvrtcProduct
from octavo.ops.interface import Projection
from octavo.ops.reference.backend import ReferenceOps
from octavo.weights.forms import Float8Weight, Groups
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, each_dtype, on_device, random_table
from tests.support.weight_forms import FORMS, RARE_FORMS, random_weight

pytestmark = [pytest.mark.usefixtures("target", "nvrtc"), pytest.mark.slow]


def check(target, weight, *tables, has_bias=True):
    projection = Projection(weight, torch.randn(weight.shape[0]) if has_bias else None)
    product = NvrtcProduct(target, on_device(target, projection))
    for x in tables:
        assert_close(target, product(x), ReferenceOps().linear([projection])(x.float().cpu()))


@pytest.mark.parametrize(("index", "form"), list(enumerate([*FORMS, *RARE_FORMS])))
def test_every_form_fused_and_widened(index, form):
    target = make_target((torch.float32, torch.float16, torch.bfloat16)[index % 3])
    inputs = (300, 328)[index % 2]
    weight = random_weight(form, 21, inputs, target.dtype)
    check(target, weight, random_table(target, 3, inputs), random_table(target, 33, inputs))


@each_dtype
def test_every_tile_and_a_widening_in_slices(dtype, monkeypatch):
    monkeypatch.setattr(widening.WideningProduct.__init__, "__defaults__", (8 * 2200,))
    target = make_target(dtype)
    tables = [random_table(target, rows, 2200) for rows in (1, 2, 4, 7, 9, 32, 33)]
    check(target, random_weight("int4, zero points", 19, 2200), *tables, has_bias=False)


def test_every_float8_code_is_exact(target):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = codes.view(torch.float8_e4m3fn)[:, None]
    weight = Float8Weight(codes=codes, inputs=1, scales=(Groups(torch.ones(254, 1), 1),))
    result = NvrtcProduct(target, on_device(target, Projection(weight)))(random_table(target, 1, 1).fill_(1))
    assert torch.equal(result[0].cpu(), codes[:, 0].float())


def test_an_input_order_strided_activations_and_a_slice_of_a_weight():
    target = make_target(torch.float16)
    tables = [random_table(target, rows, 95)[:, 3:93] for rows in (1, 40)]
    check(target, random_weight("int4, zero points", 20, 90, columns=200).select_rows(slice(3, 17)), *tables)
    check(target, random_weight("int4, zero points", 5, 200), random_table(target, 1, 203)[:, 3:])


def test_a_nan_reaches_its_own_row_alone_and_no_rows_or_a_wrong_width_reach_no_kernel():
    target = make_target(torch.float16)
    product = NvrtcProduct(target, on_device(target, Projection(random_weight("int4, zero points", 9, 200))))
    x = random_table(target, 3, 200)
    x[1, 0] = torch.nan
    assert product(x).isnan().tolist() == [[row == 1] * 9 for row in range(3)]
    assert product(x[:0]).shape == (0, 9)
    with pytest.raises(ValueError, match="rows of 200, and not of 199"):
        product(x[:, 1:])
