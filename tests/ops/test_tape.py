from array import array

import numpy as np
import pytest
import torch

from octavo.executor.batch import pack_batch
from octavo.ops.interface import Batch
from octavo.scheduler.step import Chunk
from tests.support.logits import load_worker


@pytest.mark.parametrize("misuse", [lambda x: x + x, bool, lambda x: x == 0, torch.relu, np.asarray, lambda x: x[0]])
def test_a_stray_operation_cannot_be_recorded(cpu, misuse):
    with pytest.raises(TypeError):
        cpu.program(misuse, 1)


def test_a_value_from_outside_cannot_be_recorded(cpu):
    constant = cpu.from_tensor(torch.zeros(1, 4))
    with pytest.raises(TypeError, match="only the program's inputs"):
        cpu.program(lambda x: cpu.add(x, constant), 1)


def test_later_ops_do_not_overwrite_an_early_result(cpu):
    def doublings(x):
        values = [x]
        for _ in range(5):
            values.append(cpu.add(values[-1], values[-1]))
        return values[5], values[1], values[3]

    program = cpu.program(doublings, 1)
    for x in (torch.randn(3, 4), torch.randn(7, 4)):
        results = program(cpu.from_tensor(x))
        assert torch.equal(torch.stack([cpu.to_tensor(y) for y in results]), torch.stack([32 * x, 2 * x, 8 * x]))


def test_no_step_reads_what_another_left_behind(tiny_llama):
    worker = load_worker(tiny_llama, backend="cpu")
    model = worker.model
    program = worker.ops.program(lambda *inputs: model.head(model.forward(Batch(*inputs))), len(Batch._fields))

    def logits(length):
        chunk = Chunk(0, 0, list(range(length)), array("i", range(20)), True)
        return worker.ops.to_tensor(program(*pack_batch([chunk], [length - 1], 16)))

    expected = {length: logits(length) for length in (1, 13, 300)}
    for length in (13, 300, 1):
        program.tape.poison()
        worker.ops.context.poison()
        assert torch.equal(logits(length), expected[length])
    # A few slots serve every layer.
    with pytest.raises(ValueError, match="no such slot"):
        program.tape.slot(len(Batch._fields) + 6)
