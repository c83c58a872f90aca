from types import SimpleNamespace
from typing import get_args

import pytest
import torch

from octavo.ops.interface import Activation, Norm
from octavo.ops.reference.activations import ACTIVATIONS
from octavo.ops.reference.backend import ReferenceOps
from tests.support.cuda import make_target
from tests.support.cuda_products import assert_close, each_dtype, random_table

pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(params=["triton", pytest.param("nvrtc", marks=pytest.mark.slow)])
def kernels(request):
    if request.param == "nvrtc":
        request.getfixturevalue("nvrtc")
    module = pytest.importorskip(f"octavo.ops.cuda.{request.param}_rowwise")
    names = ("norm", "add_norm", "gated_activation")
    return SimpleNamespace(**{name: getattr(module, f"{request.param}_{name}") for name in names})


@each_dtype
@pytest.mark.parametrize(
    ("rows", "width", "centers", "has_bias"), [(19, 40, False, False), (2, 3420, True, True), (3, 64, True, False)]
)
def test_norms(kernels, dtype, rows, width, centers, has_bias):
    target = make_target(dtype)
    norm = Norm(torch.randn(width), 0.1, torch.randn(width) if has_bias else None, centers)
    x, residual = (random_table(target, rows, width + 3) + 2)[:, 3:], random_table(target, rows, width)
    plain = [table.to("cpu", torch.float32, copy=True) for table in (x, residual)]
    assert_close(target, kernels.norm(target, norm)(x), ReferenceOps().norm(norm)(plain[0]))
    results = kernels.add_norm(target, norm)(x, residual)
    for result, expected in zip(results, ReferenceOps().add_norm(norm)(*plain), strict=True):
        assert_close(target, result, expected)
    assert torch.equal(residual.float().cpu(), plain[1])


def test_a_norm_over_runs_of_a_row(kernels, target):
    x, norm = random_table(target, 3, 40)[:, 4:], Norm(torch.randn(12), 0.1)
    assert_close(target, kernels.norm(target, norm)(x), ReferenceOps().norm(norm)(x.cpu()))


def test_squares_do_not_overflow_float16(kernels):
    target, norm = make_target(torch.float16), Norm(torch.ones(64), 1e-6)
    x = random_table(target, 2, 64) * 10_000
    assert_close(target, kernels.norm(target, norm)(x), ReferenceOps().norm(norm)(x.float().cpu()))


@each_dtype
@pytest.mark.parametrize("activation", get_args(Activation))
def test_gated_activations_on_the_halves_of_a_table(kernels, dtype, activation):
    target = make_target(dtype)
    for rows, width in [(2, 1100), (19, 37)]:
        gate, up = (random_table(target, rows, 2 * width) * 2).chunk(2, dim=1)
        expected = ACTIVATIONS[activation](gate.float().cpu()) * up.float().cpu()
        assert_close(target, kernels.gated_activation(target, activation)(gate, up), expected)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_extreme_gates(kernels, target, activation):
    gate = torch.tensor([[-6e4, -100, -12, 0, 12, 100, 6e4, torch.nan]], device=target.device)
    result = kernels.gated_activation(target, activation)(gate, torch.ones_like(gate))
    torch.testing.assert_close(result.cpu(), ACTIVATIONS[activation](gate.cpu()), equal_nan=True)


def test_no_rows(kernels, target):
    empty, norm = random_table(target, 0, 8), Norm(torch.ones(8), 1e-6)
    results = [
        kernels.norm(target, norm)(empty),
        *kernels.add_norm(target, norm)(empty, empty),
        kernels.gated_activation(target, "silu")(empty, empty),
    ]
    assert [result.shape for result in results] == [(0, 8)] * 4


def test_wrong_shapes_never_reach_a_kernel(kernels, target):
    narrow, wide, norm = random_table(target, 2, 7), random_table(target, 2, 8), Norm(torch.ones(8), 1e-6)
    with pytest.raises(ValueError, match="rows of 8, and not of 7"):
        kernels.norm(target, norm)(narrow)
    for layer in kernels.add_norm(target, norm), kernels.gated_activation(target, "silu"):
        with pytest.raises(ValueError, match="do not match"):
            layer(wide, narrow)
