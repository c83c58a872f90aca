"""The native collectives, with threads for ranks."""

import mmap
import time
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from octavo.ops.cpu import _native
from octavo.ops.cpu.backend import CpuOps
from octavo.ops.reference.backend import ReferenceOps
from tests.support.ops import run
from tests.support.ranks import in_threads
from tests.support.weight_forms import FORMS, random_weight

BEST = _native.usable_instruction_sets()[0]


def groups(size, bytes_per_rank=100_000):
    memory = np.frombuffer(mmap.mmap(-1, size * bytes_per_rank), np.uint8)
    return [SimpleNamespace(rank=rank, size=size, shared_memory=memory) for rank in range(size)]


@pytest.mark.parametrize("instruction_set", _native.usable_instruction_sets())
@pytest.mark.parametrize("size", [1, 2, 5])
def test_sums_are_in_the_order_of_the_ranks(instruction_set, size):
    # The largest takes several rounds, and a round several tasks.
    tables = [torch.randn(size, *shape) for shape in [(1, 1), (0, 7), (16, 960), (3, 5), (71, 1001)]]

    def rank(group):
        ops = CpuOps(instruction_set, 1 + group.rank % 3, eager=group.rank == 1)
        return [run(ops, lambda ops: ops.sum_over(group), parts[group.rank]) for parts in tables]

    for results in in_threads(rank, groups(size)):
        for result, parts in zip(results, tables, strict=True):
            assert torch.equal(result, reduce(torch.add, parts))


@pytest.mark.parametrize("widths", [[5], [32, 32], [30_000, 17], [3, 0, 700, 45]])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_columns_are_joined(widths, rows):
    whole = torch.randn(rows, sum(widths))

    def rank(group):
        return run(CpuOps(BEST, 2), lambda ops: ops.join_columns(group, widths), whole.split(widths, 1)[group.rank])

    assert all(torch.equal(result, whole) for result in in_threads(rank, groups(len(widths))))


def test_a_rank_that_runs_ahead_overwrites_nothing():
    tables = torch.randn(200, 3, 2, 50)

    def rank(group):
        ops, results = CpuOps(BEST, 1), []
        total, join = ops.sum_over(group), ops.join_columns(group, [50] * 3)
        program = ops.program(lambda x: ops.add(join(total(x)), join(x)), 1)
        for step, parts in enumerate(tables):
            if step % 70 == group.rank:
                # For long enough that the others fall asleep.
                time.sleep(0.02)
            results.append(ops.to_tensor(program(ops.from_tensor(parts[group.rank]))))
        return torch.stack(results)

    expected = torch.stack([torch.cat([(a + b + c) + part for part in (a, b, c)], 1) for a, b, c in tables])
    assert all(torch.equal(result, expected) for result in in_threads(rank, groups(3, 320)))


@pytest.mark.parametrize("shapes", [[(2, 8), (3, 8)], [(0, 8), (1, 8)], [(4, 8), (8, 4)]])
def test_every_rank_hears_that_the_shapes_differ(shapes):
    def rank(group):
        with pytest.raises(ValueError, match="out of step"):
            run(CpuOps(BEST, 1), lambda ops: ops.sum_over(group), torch.zeros(shapes[group.rank]))

    in_threads(rank, groups(2))


def test_bad_groups_and_widths_are_refused():
    ops, (group,) = CpuOps(BEST, 1), groups(1)
    for memory, rank, message in [
        (group.shared_memory, 2, "not in the group"),
        (group.shared_memory[4:], 0, "cache line"),
        (group.shared_memory[:256], 0, "too small"),
    ]:
        with pytest.raises(ValueError, match=message):
            _native.Exchange(memory, rank, 2)
    for widths, message in [([4, 4], "needs a width"), ([-1], "negative"), ([5], "this rank's width")]:
        with pytest.raises(ValueError, match=message):
            ops.join_columns(group, widths)(ops.from_tensor(torch.zeros(1, 4)))


def test_a_tape_goes_on_working_after_the_network_fails_in_it():
    def double(table):
        if table.isnan().any():
            raise ConnectionError("the peer has gone")
        return table * 2

    ops = CpuOps(BEST, 2)
    total = ops.sum_over(SimpleNamespace(rank=0, size=2, shared_memory=None, sum=double))
    program = ops.program(lambda x: ops.add(total(total(x)), x), 1)
    with pytest.raises(ConnectionError, match="has gone"):
        program(ops.from_tensor(torch.full((1, 1), torch.nan)))
    assert ops.to_tensor(program(ops.from_tensor(torch.ones(2, 3)))).tolist() == [[5] * 3] * 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ops", [ReferenceOps(), CpuOps(BEST, 2)], ids=["reference", "cpu"])
def test_a_slice_of_an_embedding_gives_zeros_for_other_ids(ops, form):
    weight, ids = random_weight(form, 100, 256), torch.tensor([0, 31, 32, 33, 63, 64, 99])
    whole = run(ops, lambda ops: ops.embedding(ops.matrix(weight), 0.5), ids.tolist())
    for rows in (slice(0, 32), slice(32, 64), slice(64, 100)):
        layer = ops.embedding(ops.matrix(weight.select_rows(rows)), 0.5, rows.start)
        is_own = (ids >= rows.start) & (ids < rows.stop)
        assert torch.equal(run(ops, lambda ops, layer=layer: layer, ids.tolist()), whole * is_own[:, None])
