"""Takes a paged attention layer and `reference` through the same steps."""

import random
from array import array

import numpy as np
import torch

from octavo.executor.batch import pack_batch
from octavo.ops.interface import Batch
from octavo.ops.reference.backend import ReferenceOps
from octavo.scheduler.step import Chunk

BLOCK_COUNT = 64
# Each maps a sequence to the start and the end of its tokens.
MIXED_STEPS = (
    {0: (0, 70), 1: (0, 31), 2: (0, 1)},
    {1: (31, 32), 0: (70, 143), 2: (1, 2), 3: (0, 16)},
    {2: (2, 3), 1: (32, 33), 0: (143, 144), 3: (16, 20)},
    {3: (20, 21), 0: (144, 145), 1: (33, 34)},
)


class Sequences:
    def __init__(self, block_size):
        self._block_size, self._tables = block_size, {}
        self._free = random.Random(0).sample(range(BLOCK_COUNT), BLOCK_COUNT)

    def batch(self, spans):
        chunks = []
        for index, (start, end) in spans.items():
            table = self._tables.setdefault(index, array("i"))
            # Odd sequences hold a block that they do not use yet.
            while (len(table) - index % 2) * self._block_size < end:
                table.append(self._free.pop())
            chunks.append(Chunk(index, start, [0] * (end - start), table, False))
        return pack_batch(chunks, [], self._block_size)


def padded(host, size):
    """A decode batch as a CUDA graph takes it."""
    extra = size - len(host.slots)
    return host._replace(
        slots=np.pad(host.slots, (0, extra), constant_values=-1),
        query_starts=np.arange(size + 1, dtype=np.int32),
        sequence_lengths=np.pad(host.sequence_lengths, (0, extra)),
        block_starts=np.pad(host.block_starts, (0, extra), mode="edge"),
        block_ids=np.pad(host.block_ids, (0, 5)),
    )


def on_device(host, device):
    return Batch(*(torch.from_numpy(part).to(device) for part in host))


class ComparedLayer:
    def __init__(self, layer, target, spec, cache, head_norms=(), *, tolerance):
        self.layer, self.target, self.spec, self.tolerance = layer, target, spec, tolerance
        self.reference = ReferenceOps().paged_attention(spec, cache, head_norms)
        self.allocate()

    def allocate(self):
        self.layer.allocate(BLOCK_COUNT)
        self.reference.allocate(BLOCK_COUNT)

    def inputs(self, count):
        """All but the last four dimensions of a head are rotated."""
        spec = self.spec
        qkv = torch.randn(count, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size).to(self.target.dtype)
        turns = torch.rand(count, spec.head_size // 2 - 2) * 6
        return qkv.to(self.target.device), torch.cat([turns.cos(), turns.sin()], dim=1).to(self.target.device)

    def check(self, host, batch=None):
        """`batch` is what the layer is given, if that is not just `host` on the device."""
        batch = batch or on_device(host, self.target.device)
        qkv, angles = self.inputs(len(batch.slots))
        self.compare(self.layer(qkv, angles, batch), qkv, angles, host)

    def compare(self, output, qkv, angles, host):
        count = len(host.slots)
        expected = self.reference(qkv[:count].float().cpu(), angles[:count].cpu(), on_device(host, "cpu"))
        assert output.dtype == self.target.dtype
        torch.testing.assert_close(output[:count].float().cpu(), expected, atol=self.tolerance, rtol=0)
        assert output.shape[0] == len(qkv)
        assert not output[count:].any()
