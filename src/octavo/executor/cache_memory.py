"""The bytes of a worker's blocks and state slots, for the prefix cache on disk."""

from __future__ import annotations

from collections.abc import Callable

from octavo.executor.worker import Worker


class HostCacheMemory:
    """The scheduler's `CacheMemory`, for a cache in the machine's own memory."""

    def __init__(self, worker: Worker, forget_block: Callable[[int], None] | None) -> None:
        """`forget_block` tells a draft head that what it has kept under a block's id is no longer that block's."""
        plan = worker.plan
        layers = list(zip(worker.attention_layers, plan.group_of_layer, strict=True))
        self._state_layers = list(worker.state_layers)
        self._state_column = plan.group_count
        # By column and layer: [blocks, bytes]
        self._columns = [
            [layer.memory() for layer, own in layers if own == group] for group in range(plan.group_count)
        ] + [[layer.memory() for layer in self._state_layers]]
        self._forget_block = forget_block

    @property
    def piece_sizes(self) -> list[list[int]]:
        return [[table.shape[1] for table in column] for column in self._columns]

    def view(self, column: int, block_id: int) -> list[memoryview]:
        return [table[block_id].data for table in self._columns[column]]

    def mark_replaced(self, column: int, block_id: int, draft_count: int) -> None:
        if column == self._state_column:
            for layer in self._state_layers:
                layer.set_draft_count(block_id, draft_count)
        elif self._forget_block is not None:
            self._forget_block(block_id)

    def close(self) -> None:
        self._columns, self._state_layers, self._forget_block = [], [], None
