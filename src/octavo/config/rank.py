"""Which part of a model one rank holds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelRank:
    # Each layer is sharded across the ranks of a tensor-parallel group.
    tensor_rank: int = 0
    tensor_size: int = 1
    # The layers are divided among the stages of a pipeline.
    stage: int = 0
    stage_count: int = 1

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stage_count - 1

    @property
    def is_alone(self) -> bool:
        return self.tensor_size == self.stage_count == 1


def parallel_ranks(tensor_size: int, stage_count: int) -> list[ParallelRank]:
    """The ranks of one replica, in order."""
    return [
        ParallelRank(rank, tensor_size, stage, stage_count)
        for stage in range(stage_count)
        for rank in range(tensor_size)
    ]
