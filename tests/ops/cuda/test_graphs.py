import numpy as np
import torch

from octavo.ops.cuda.backend import CudaOps
from octavo.ops.cuda.graphs import StepProgram
from octavo.ops.interface import Batch, StepLimits


def test_padding_has_no_state_and_names_no_output_row_twice(target, replays):
    def forward(batch):
        return torch.cat([batch.output_rows, batch.state_uses, batch.visible_ends])

    program = StepProgram(forward, target.device, StepLimits(4, 1), lambda *_: None, CudaOps._new_recorder(None))
    for rows, padded_rows in [([0, 1, 2], [0, 1, 2, 3]), ([0, 2], [0, 2, 1, 3]), ([], [0, 1, 2, 3])]:
        uses = list(range(len(rows), len(rows) + 12))
        lists = [5] * 3, [0] * 3, [0, 16, 32], range(4), [1] * 3, range(4), range(3), rows, uses, [1] * 3
        result = program(Batch(*(np.array(values, np.int32) for values in lists)))
        assert result.tolist() == [*padded_rows, *uses, -1, -1, 0, 0]
    assert len(replays) == 2
