from typing import get_args

import numpy as np
import pytest
import torch
from transformers.models.ministral3.modeling_ministral3 import get_llama_4_attn_scale

from octavo.ops.interface import Activation, Norm
from octavo.ops.reference.backend import ReferenceOps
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


@pytest.mark.parametrize("rows", [0, 5])
def test_a_norm_takes_each_run_by_itself(cpu, rows):
    norm, x = Norm(torch.randn(19), 0.01), torch.randn(rows, 57) * torch.logspace(-1, 2, 57)
    expected = torch.nn.functional.rms_norm(x.view(rows, 3, 19), [19], norm.weight, 0.01).flatten(1)
    for backend in (cpu, ReferenceOps()):
        torch.testing.assert_close(run(backend, lambda ops: ops.norm(norm), x), expected)


@pytest.mark.parametrize("gate_count", [1, 21, 42])
def test_multiply(cpu, gate_count):
    for rows, activation in zip([0, 1, 500, 2, 3, 4, 5], get_args(Activation), strict=True):
        gates, x = torch.randn(rows, gate_count) * 3, torch.randn(rows, 42)
        assert_matches_reference(cpu, lambda ops: ops.multiply(activation), gates, x, tolerance=4e-6)  # noqa: B023
    expected = gates.sigmoid().repeat_interleave(42 // gate_count, dim=1) * x
    torch.testing.assert_close(run(cpu, lambda ops: ops.multiply("sigmoid"), gates, x), expected)


@pytest.mark.parametrize("rows", [0, 7])
def test_scale_clamp_and_select_columns(cpu, rows):
    x = torch.randn(rows, 37) * 3
    x[:1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    for build, expected in [
        (lambda ops: ops.scale(0.3), x * 0.3),
        (lambda ops: ops.clamp(-1, 2.5), x.clamp(-1, 2.5)),
        (lambda ops: ops.clamp(-torch.inf, torch.inf), x),
        (lambda ops: ops.select_columns(3, 37), x[:, 3:]),
    ]:
        for backend in (cpu, ReferenceOps()):
            torch.testing.assert_close(run(backend, build, x), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "expected"), [([2, 0], [6, 7, 8, 0, 1, 2]), ([], [])])
def test_select_positions(cpu, rows, expected):
    for ops in (cpu, ReferenceOps()):
        chosen = ops.program(ops.select_positions(3), 2)(np.arange(9, dtype=np.int32), np.array(rows, np.int32))
        assert ops.to_indices(chosen).tolist() == expected


@pytest.mark.parametrize("positions", [[0, 15, 16, 100, 2**20], []])
def test_position_scales_are_those_of_ministral(cpu, positions):
    expected = get_llama_4_attn_scale(torch.tensor([positions]), 0.1, 16).reshape(-1, 1)
    for backend in (cpu, ReferenceOps()):
        torch.testing.assert_close(run(backend, lambda ops: ops.position_scales(0.1, 16), positions), expected)


@pytest.mark.parametrize(
    ("build", "inputs", "words"),
    [
        (lambda ops: ops.multiply(), [torch.ones(2, 4), torch.ones(2, 6)], "gates that divide"),
        (lambda ops: ops.multiply(), [torch.ones(1, 6), torch.ones(2, 6)], "each row needs gates"),
        (lambda ops: ops.norm(Norm(torch.ones(4), 0.1)), [torch.ones(2, 6)], "does not match the norm"),
        (lambda ops: ops.select_columns(2, 7), [torch.ones(2, 6)], "out of range"),
        (lambda ops: ops.select_positions(2), [[0, 1, 2, 3], [2]], "out of range"),
        (lambda ops: ops.position_scales(0.1, 0), [[0]], "period"),
        (lambda ops: ops.clamp(1, 0), [torch.ones(1, 1)], "low limit"),
    ],
)
def test_bad_shapes_and_limits_raise(cpu, build, inputs, words):
    with pytest.raises(ValueError, match=words):
        run(cpu, build, *inputs)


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
