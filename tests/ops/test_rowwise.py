import pytest
import torch

from octavo.ops.interface import Norm
from tests.support.ops import assert_matches_reference, run


@pytest.mark.parametrize("width", [1, 15, 16, 73, 960])
@pytest.mark.parametrize("is_layer_norm", [False, True])
@pytest.mark.slow
def test_norms(cpu, width, is_layer_norm):
    norm = Norm(torch.randn(width), 0.01, torch.randn(width) if is_layer_norm else None, is_layer_norm)
    x, residual = torch.randn(37, width) * 5 + 3, torch.randn(37, width)
    assert_matches_reference(cpu, lambda ops: ops.norm(norm), x)
    assert_matches_reference(cpu, lambda ops: lambda a, b: ops.add_norm(norm)(a, b)[0], x, residual)
    assert_matches_reference(cpu, lambda ops: lambda a, b: ops.add_norm(norm)(a, b)[1], x, residual)


def test_add_cap_and_rearrange(cpu):
    table = torch.randn(12, 21) * 40
    assert_matches_reference(cpu, lambda ops: ops.add, table, table.flip(0), tolerance=0)
    assert_matches_reference(cpu, lambda ops: ops.soft_cap(30), table)
    assert_matches_reference(cpu, lambda ops: ops.join_rows(4), table, tolerance=0)
    for rows in ([], [11, 2]):
        assert_matches_reference(
            cpu, lambda ops: ops.replace_rows, table, rows, torch.randn(len(rows), 21), tolerance=0
        )
    with pytest.raises(ValueError, match="do not match"):
        run(cpu, lambda ops: ops.replace_rows, table, [1, 2], table[:1])


def test_rotary_angles_on_three_axes(cpu):
    frequencies, axes = torch.rand(7), [0, 0, 1, 1, 1, 2, 2]
    assert_matches_reference(cpu, lambda ops: ops.rotary_angles(frequencies, 1.0, axes), [0, 5, 9, 100, 2, 30])


def test_rotary_angles(cpu):
    frequencies = 1e6 ** -torch.linspace(0, 1, 19)
    assert_matches_reference(cpu, lambda ops: ops.rotary_angles(frequencies, 1.2), [0, 1, 17, 4095, 131_071])


def test_select_rows(cpu):
    table = torch.randn(9, 21)
    assert_matches_reference(cpu, lambda ops: ops.select_rows, table, [8, 0, 3, 3], tolerance=0)
    assert run(cpu, lambda ops: ops.select_rows, table, []).shape == (0, 21)
    with pytest.raises(ValueError, match="out of range"):
        run(cpu, lambda ops: ops.select_rows, table, [9])
