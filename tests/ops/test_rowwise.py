import pytest
import torch

from tests.support.ops import assert_matches_reference, run


@pytest.mark.parametrize("width", [1, 15, 16, 73, 960])
def test_norms(cpu, width):
    weight, x, residual = torch.randn(width), torch.randn(37, width) * 5, torch.randn(37, width)
    assert_matches_reference(cpu, lambda ops: ops.norm(weight, 0.01), x)
    assert_matches_reference(cpu, lambda ops: lambda a, b: ops.add_norm(weight, 0.01)(a, b)[0], x, residual)
    assert_matches_reference(cpu, lambda ops: lambda a, b: ops.add_norm(weight, 0.01)(a, b)[1], x, residual)


def test_rotary_angles(cpu):
    frequencies = 1e6 ** -torch.linspace(0, 1, 19)
    assert_matches_reference(cpu, lambda ops: ops.rotary_angles(frequencies, 1.2), [0, 1, 17, 4095, 131_071])


def test_select_rows(cpu):
    table = torch.randn(9, 21)
    assert_matches_reference(cpu, lambda ops: ops.select_rows, table, [8, 0, 3, 3], tolerance=0)
    assert run(cpu, lambda ops: ops.select_rows, table, []).shape == (0, 21)
    with pytest.raises(ValueError, match="out of range"):
        run(cpu, lambda ops: ops.select_rows, table, [9])
