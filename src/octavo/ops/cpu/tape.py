"""Records a forward pass once, so that running it is one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from octavo.ops.cpu import _native
from octavo.ops.interface import Value


class Symbol:
    """Stands for a value while a tape is recorded.

    It refuses everything but being passed to a layer: anything else would run once, during recording, and
    its result would be frozen into the tape.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("A model's values are opaque: pass them to a layer, and do nothing else with them.")

    __bool__ = __eq__ = __ne__ = __array__ = _refuse
    __hash__ = object.__hash__


# An op, its inputs and its outputs.
_Entry = tuple[_native.Op, Sequence[Symbol], Sequence[Symbol]]


class Recording:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def append(self, op: _native.Op, inputs: Sequence[Value]) -> list[Symbol]:
        if not all(isinstance(value, Symbol) and value.recording is self for value in inputs):
            raise TypeError("A recorded layer takes only the program's inputs and other layers' results.")
        outputs = [Symbol(self) for _ in range(op.output_count)]
        self.entries.append((op, inputs, outputs))
        return outputs


def record(
    forward: Callable[..., Value], input_count: int
) -> tuple[_native.Tape, _native.Buffer | tuple[_native.Buffer, ...]]:
    """The tape, and the buffer in which each run leaves the result. A tuple of results gets a tuple of buffers."""
    recording = Recording()
    inputs = [Symbol(recording) for _ in range(input_count)]
    result = forward(*inputs)
    # The symbols point back at the recording. That cycle would hold the ops, and so the weights.
    entries, recording.entries = recording.entries, []
    results = result if isinstance(result, tuple) else (result,)
    slots = _assign_slots(entries, inputs, results)
    tape = _native.Tape(input_count, max(slots.values()) + 1)
    for op, reads, writes in entries:
        tape.append(op, [slots[symbol] for symbol in reads], [slots[symbol] for symbol in writes])
    buffers = tuple(tape.slot(slots[symbol]) for symbol in results)
    return tape, buffers if isinstance(result, tuple) else buffers[0]


def _assign_slots(entries: list[_Entry], inputs: list[Symbol], results: Sequence[Symbol]) -> dict[Symbol, int]:
    """A slot is used again once its value is dead, so a whole model works in a handful of warm buffers."""
    last_use = {symbol: index for index, (_, reads, writes) in enumerate(entries) for symbol in (*reads, *writes)}
    for symbol in (*inputs, *results):
        last_use.pop(symbol, None)
    slots = {symbol: slot for slot, symbol in enumerate(inputs)}
    slot_count = len(inputs)
    free: list[int] = []
    for index, (_, reads, writes) in enumerate(entries):
        for symbol in writes:
            if not free:
                free.append(slot_count)
                slot_count += 1
            slots[symbol] = free.pop()
        free.extend(sorted({slots[symbol] for symbol in (*reads, *writes) if last_use.get(symbol) == index}))
    return slots
