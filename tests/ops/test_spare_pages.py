"""Results of ops that run outside a tape reuse each other's memory."""

import pytest
import torch


def test_a_result_keeps_its_values_while_it_is_held(cpu):
    generator, held = torch.Generator().manual_seed(0), []
    for rows in torch.randint(250, 400, (40,), generator=generator).tolist():
        table = torch.randn(rows, 300, generator=generator)
        held.append((cpu.add(*[cpu.from_tensor(table)] * 2), 2 * table))
        if len(held) > 3:
            del held[rows % 4]
        if rows % 16 == 0:
            cpu.release_scratch()
        assert all(torch.equal(cpu.to_tensor(result), expected) for result, expected in held)


def test_a_result_that_was_let_go_spares_the_next_its_page_faults(cpu):
    resource = pytest.importorskip("resource")
    table = cpu.from_tensor(torch.ones(256, 1024))
    cpu.add(table, table)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        cpu.add(table, table)
    # Each has 256 pages.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 50 * 256 / 4
