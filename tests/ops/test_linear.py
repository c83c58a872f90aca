from typing import get_args

import pytest
import torch

from octavo.ops.interface import Activation, Projection
from octavo.weights.forms import FloatWeight
from tests.support.ops import assert_matches_reference, run

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def weight(outputs, inputs, dtype=torch.float32):
    return FloatWeight((torch.randn(outputs, inputs) / inputs**0.5).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (32, 64), (33, 31), (107, 73), (70, 3420)])
@pytest.mark.slow
def test_linear(cpu, dtype, outputs, inputs):
    matrix, bias = weight(outputs, inputs, dtype), torch.randn(outputs)

    def build(ops):
        return ops.linear([Projection(ops.matrix(matrix), bias)])

    for rows in [*range(14), 25, 211]:
        assert_matches_reference(cpu, build, torch.randn(rows, inputs))


def test_a_matrix_may_be_fused_with_itself(cpu):
    matrix, x = cpu.matrix(weight(40, 50)), torch.randn(9, 50)
    alone = run(cpu, lambda ops: ops.linear([Projection(matrix)]), x)
    assert torch.equal(run(cpu, lambda ops: ops.linear([Projection(matrix)] * 2), x), alone.repeat(1, 2))


def test_fused_parts_may_differ(cpu):
    parts = [
        (weight(40, 50, DTYPES[0]), None),
        (weight(7, 50, DTYPES[1]), torch.randn(7)),
        (weight(65, 50, DTYPES[2]), None),
    ]

    def build(ops):
        return ops.linear([Projection(ops.matrix(matrix), bias) for matrix, bias in parts])

    assert_matches_reference(cpu, build, torch.randn(19, 50))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_gated_linear(cpu, activation):
    parts = [(weight(45, 37, dtype), torch.randn(45)) for dtype in DTYPES[1:]]

    def build(ops):
        return ops.gated_linear(*[Projection(ops.matrix(matrix), bias) for matrix, bias in parts], activation)

    assert_matches_reference(cpu, build, torch.randn(23, 37) * 2)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activation_over_its_whole_range(cpu, activation):
    def build(ops):
        return ops.linear([Projection(ops.matrix(FloatWeight(torch.ones(1, 1))))], activation)

    inputs = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e6, -200, -88, 0, 88, 200, 1e6])])
    assert_matches_reference(cpu, build, inputs[:, None], tolerance=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_is_exact(cpu, dtype):
    matrix = weight(71, 45, dtype)
    matrix.values[0, :3] = torch.tensor([6e-8, -3e-5, 65_000])

    def build(ops):
        return ops.embedding(ops.matrix(matrix), 0.5)

    assert_matches_reference(cpu, build, [0, 70, 31, 32, 0], tolerance=0)


def test_a_row_has_the_same_bits_in_any_batch(cpu):
    layer, inputs = cpu.linear([Projection(cpu.matrix(weight(70, 200, torch.bfloat16)))]), torch.randn(300, 200)
    whole = run(cpu, lambda _: layer, inputs)
    for rows in range(1, 15):
        assert torch.equal(run(cpu, lambda _: layer, inputs[5 : 5 + rows]), whole[5 : 5 + rows])


def test_bad_shapes_and_indices_raise(cpu):
    matrix = cpu.matrix(weight(10, 8))
    with pytest.raises(ValueError, match="width"):
        run(cpu, lambda ops: ops.linear([Projection(matrix)]), torch.randn(2, 9))
    with pytest.raises(ValueError, match="bias"):
        cpu.linear([Projection(matrix, torch.randn(9))])
    for token_id in (-1, 10):
        with pytest.raises(ValueError, match="vocabulary"):
            run(cpu, lambda ops: ops.embedding(matrix), [token_id])
