"""Gives adapters their slots on the ranks, and tells each step which tokens take which."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.executor.model_io import ModelInput, ModelOutput
from octavo.executor.step_processor import StepProcessor
from octavo.lora.adapter import Adapter
from octavo.ops.interface import Batch
from octavo.scheduler.step import ChunkResult, Step


@dataclass(slots=True)
class _SlotAssignment:
    slot: int
    # Whether a step that carried the adapter has completed. One that failed may have left anything in the slot.
    is_loaded: bool = False


@dataclass(slots=True)
class PreparedLoRAStep:
    model_input: ModelInput
    inner: Any
    assignments: list[_SlotAssignment]


class LoRAManager:
    """Ranks run steps in order, so a slot may be reassigned while an earlier step that reads it is in flight."""

    def __init__(self, inner: StepProcessor, slot_count: int) -> None:
        self._inner = inner
        self._slot_count = slot_count
        self._adapters: dict[int, Adapter] = {}
        # By digest, with the least recently used first.
        self._assignments: OrderedDict[bytes, _SlotAssignment] = OrderedDict()

    def pack(self, step: Step) -> Batch:
        return self._inner.pack(step)

    def prepare_inputs(self, step: Step, batch: Batch) -> PreparedLoRAStep:
        self._adapters |= {new.sequence_id: new.adapter for new in step.admitted if new.adapter is not None}
        try:
            inner = self._inner.prepare_inputs(step, batch)
            return PreparedLoRAStep(inner.model_input, inner, self._assign_slots(inner.model_input))
        finally:
            for sequence_id in step.released:
                self._adapters.pop(sequence_id, None)

    def process_outputs(self, prepared: PreparedLoRAStep, model_output: ModelOutput) -> list[ChunkResult]:
        for assignment in prepared.assignments:
            assignment.is_loaded = True
        return self._inner.process_outputs(prepared.inner, model_output)

    def _assign_slots(self, model_input: ModelInput) -> list[_SlotAssignment]:
        adapters = [self._adapters.get(chunk.sequence_id) for chunk in model_input.chunks]
        needed = {adapter.digest: adapter for adapter in adapters if adapter is not None}
        if not needed:
            return []
        if len(needed) > self._slot_count:
            raise RuntimeError(f"A step needs {len(needed)} adapters, and max_loras is {self._slot_count}.")
        # Adapters that have a slot go first, so that none of them is evicted for another in this step.
        for digest in sorted(needed, key=lambda digest: digest not in self._assignments):
            assignment = self._take_slot(digest)
            if not assignment.is_loaded:
                model_input.loaded_adapters[assignment.slot] = needed[digest]
        slots = [-1 if adapter is None else self._assignments[adapter.digest].slot for adapter in adapters]
        # The inner processor may have lengthened the chunks.
        model_input.adapter_slots = np.repeat(np.array(slots, np.int32), np.diff(model_input.batch.query_starts))
        return [self._assignments[digest] for digest in needed]

    def _take_slot(self, digest: bytes) -> _SlotAssignment:
        if digest not in self._assignments:
            is_full = len(self._assignments) == self._slot_count
            slot = self._assignments.popitem(last=False)[1].slot if is_full else len(self._assignments)
            self._assignments[digest] = _SlotAssignment(slot)
        self._assignments.move_to_end(digest)
        return self._assignments[digest]
