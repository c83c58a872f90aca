"""Runs a step's forward pass on a GPU: one upload, and then a recorded graph if every sequence decodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from octavo.common.logs import logger
from octavo.ops.cuda.checks import require_close
from octavo.ops.cuda.graph_recording import Recorder, Results
from octavo.ops.interface import Batch, Integers, StateUse, StepLimits, Value

LARGEST_GRAPH = 512
# Triton compiles a kernel again for a pointer that is no multiple of 16 bytes.
_ALIGNMENT = 4
_MOST_POSITION_AXES = 3
_NO_STATE = np.array(StateUse(source=-1, destination=-1), np.int32)


def graph_sizes(limits: StepLimits) -> list[int]:
    largest = min(limits.max_sequences, LARGEST_GRAPH)
    return [size for size in (1, 2, 4, *range(8, 128, 8), *range(128, largest, 32)) if size < largest] + [largest]


@dataclass
class _Graph:
    replay: Callable[[], None]
    result: Results
    # The graph reads its inputs from here.
    batch: Batch
    extras: list[Tensor]
    is_checked: bool = False


class StepProgram:
    """`plan` is called first with each batch, and with the size of its graph if it has one.

    `all_agree` says whether something holds on every rank that shares the layers. They replay together or not at all.
    """

    def __init__(
        self,
        forward: Callable[..., Value],
        device: torch.device,
        limits: StepLimits,
        plan: Callable[[Batch, int | None], None],
        find_recorder: Callable[[], Recorder | None],
        all_agree: Callable[[bool], bool],
    ) -> None:
        self._forward = forward
        self._device = device
        self._plan = plan
        self._find_recorder = find_recorder
        self._all_agree = all_agree
        self._has_failed = False
        self._sizes = graph_sizes(limits)
        self._graphs: dict[tuple[object, ...], _Graph] = {}
        self._blocks_per_sequence = limits.max_blocks_per_sequence * limits.group_count
        # Each further cache group adds a slot and a block start for each sequence.
        fields = len(Batch._fields) + len(StateUse._fields) + 2 * (limits.group_count - 1)
        self._capacity = (
            self._sizes[-1] * (fields + _MOST_POSITION_AXES + self._blocks_per_sequence) + 2 * fields * _ALIGNMENT
        )

    @cached_property
    def _lists(self) -> Tensor:
        """Every graph reads its batch from here."""
        return torch.zeros(self._capacity, dtype=torch.int32, device=self._device)

    def __call__(self, batch: Batch, *extras: Value) -> Value:
        size = self._graph_size(batch, extras)
        if size is not None:
            return self._replay(size, batch, extras)
        self._plan(batch, None)
        flat, spans = _flatten([*batch, *(extra for extra in extras if isinstance(extra, np.ndarray))])
        uploaded = torch.from_numpy(flat).to(self._device, non_blocking=True)
        lists = (uploaded[span] for span in spans)
        on_gpu = Batch(*[next(lists) for _ in batch])
        return self._forward(on_gpu, *[next(lists) if isinstance(extra, np.ndarray) else extra for extra in extras])

    def _graph_size(self, batch: Batch, extras: Sequence[Value]) -> int | None:
        count = len(batch.sequence_lengths)
        if self._find_recorder() is None or self._has_failed or len(batch.token_ids) > count or count > self._sizes[-1]:
            return None
        # Only a table with a row for each token can be padded, and nothing that names its rows.
        if any(len(extra) not in (0, count if isinstance(extra, Tensor) else 0) for extra in extras):
            return None
        return next(size for size in self._sizes if size >= count)

    def _replay(self, size: int, batch: Batch, extras: Sequence[Value]) -> Results:
        padded = _pad(batch, size)
        flat, spans = _flatten([*padded._replace(block_ids=padded.output_rows), padded.block_ids])
        self._lists[: len(flat)].copy_(torch.from_numpy(flat), non_blocking=True)
        self._plan(padded, size)
        key = (
            size,
            *map(len, (padded.slots, padded.block_starts, padded.state_uses)),
            *(len(extra) > 0 for extra in extras),
        )
        graph = self._graphs.get(key)
        if graph is None:
            *lists, _ = (self._lists[span] for span in spans)
            first_block = spans[-1].start
            block_ids = self._lists[first_block : first_block + size * self._blocks_per_sequence]
            return self._record(key, Batch(*lists)._replace(block_ids=block_ids), extras)
        for fixed, extra in zip(graph.extras, extras, strict=True):
            if len(extra):
                fixed[: len(extra)] = extra
        graph.replay()
        return graph.result if graph.is_checked or _changes_a_state_in_place(batch) else self._check(graph)

    def _record(self, key: tuple[object, ...], batch: Batch, extras: Sequence[Value]) -> Results:
        recorder = self._find_recorder()
        assert recorder is not None
        fixed = [torch.as_tensor(extra, device=self._device) for extra in extras]
        spare_rows = (0, 0, 0, len(batch.token_ids) - max(map(len, fixed), default=0))
        fixed = [torch.nn.functional.pad(extra, spare_rows) if len(extra) else extra for extra in fixed]
        # Recording runs nothing, and must not be the call that compiles a kernel.
        result: Results = self._forward(batch, *fixed)
        fault = None
        try:
            self._graphs[key] = _Graph(*recorder.record(lambda: self._forward(batch, *fixed)), batch, fixed)
        except Exception as error:
            fault = f"recording one failed: {error}"
        self._settle(fault)
        return result

    def _check(self, graph: _Graph) -> Results:
        """Runs a replayed step again without its graph. That was recorded on other inputs, which it must not keep."""
        graph.is_checked, replayed = True, _finite_tables(graph.result)
        result: Results = self._forward(graph.batch, *graph.extras)
        fault = None
        try:
            for actual, expected in zip(replayed, _finite_tables(result), strict=True):
                require_close(actual, expected, torch.bfloat16)
        except ArithmeticError as error:
            fault = f"one failed its check against an eager step ({error})"
        self._settle(fault)
        return result

    def _settle(self, fault: str | None) -> None:
        if not self._all_agree(fault is None):
            logger.warning("decoding without CUDA graphs, because %s", fault or "one failed on another rank")
            self._has_failed = True
            self._graphs.clear()


def _changes_a_state_in_place(batch: Batch) -> bool:
    """Such a step cannot run twice."""
    sources, destinations = batch.state_uses.reshape(-1, len(StateUse._fields)).T[:2]
    return bool(((sources == destinations) & (sources >= 0)).any())


def _finite_tables(results: Results) -> list[Tensor]:
    """Copies, in float32."""
    return [table.float().nan_to_num(0, 0, 0) for table in (results if isinstance(results, tuple) else (results,))]


def _pad(batch: Batch, size: int) -> Batch:
    """Padding sequences have a token that is written nowhere, attends to nothing and has no state."""
    count = len(batch.sequence_lengths)

    def extend(values: Integers, length: int) -> Integers:
        extended = np.zeros(length, np.int32)
        extended[: len(values)] = values
        return extended

    slots = np.full((len(batch.slots) // count, size), -1, np.int32)
    slots[:, :count] = batch.slots.reshape(-1, count)
    # In each cache group, the blocks of the padding sequences start and end where those of the last real one end.
    block_ends = batch.block_starts[1:].reshape(-1, count)[:, np.minimum(np.arange(size), count - 1)]
    # Attention may put each output row's query back in its place, so no row is named twice.
    spare_rows = np.ones(size, bool)
    spare_rows[batch.output_rows] = False
    state_padding = np.tile(_NO_STATE, size - count if len(batch.state_uses) else 0)
    # `visible_ends` is left out: a chunk's only token has nothing ahead of it.
    return Batch(
        token_ids=extend(batch.token_ids, size),
        positions=extend(batch.positions, len(batch.positions) // count * size),
        slots=slots.ravel(),
        query_starts=np.arange(size + 1, dtype=np.int32),
        sequence_lengths=extend(batch.sequence_lengths, size),
        block_starts=np.append(batch.block_starts[:1], block_ends),
        block_ids=batch.block_ids,
        output_rows=np.append(batch.output_rows, np.flatnonzero(spare_rows)).astype(np.int32),
        state_uses=np.append(batch.state_uses, state_padding),
    )


def _flatten(lists: Sequence[Integers]) -> tuple[Integers, list[slice]]:
    starts = [0, *accumulate(-(-len(values) // _ALIGNMENT) * _ALIGNMENT for values in lists)]
    spans = [slice(start, start + len(values)) for start, values in zip(starts, lists, strict=False)]
    flat = np.zeros(starts[-1], np.int32)
    for span, values in zip(spans, lists, strict=True):
        flat[span] = values
    return flat, spans
