"""Cuts a reply into blocks of reasoning, text and tool calls, for protocols that send one block at a time."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from octavo.server.http.json_writing import ToJson, event_json
from octavo.server.serving.generation import Delta

Event: TypeAlias = dict[str, Any]
BlockKind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: BlockKind
    index: int
    # Set for a tool call, whose text is its arguments.
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)
    unique_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A `Reply` with one choice. A whole body goes through the same steps as a stream, so the two agree."""

    def __init__(self, head_value_count: int = 0) -> None:
        """`head_value_count` is for what the reply repeats of the request, at its start and its end."""
        self._head_value_count = head_value_count
        self._token_count = 0
        self.blocks: list[Block] = []
        # The delta with the finish reason, once it has come.
        self.ending: Delta | None = None
        self._calls: dict[int, Block] = {}
        self._held_space = ""
        self._has_started = False

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abstractmethod
    def on_start(self) -> Iterable[Event]: ...

    @abstractmethod
    def on_block_start(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def on_piece(self, block: Block, piece: str) -> Iterable[Event]: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def on_end(self) -> Iterable[Event]: ...

    @abstractmethod
    def on_error(self, error: Exception) -> Iterable[Event]: ...

    def on_idle(self) -> Iterable[Event]:
        """At least one event, since some clients' idle timers take no notice of a comment."""
        return [{"type": "keepalive"}]

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def is_cut_short(self) -> bool:
        return self.ending is not None and self.ending.finish_reason == "length"

    def value_count(self, delta: Delta) -> int:
        if delta.finish_reason is not None:
            return self._head_value_count + self._token_count + len(delta.token_ids)
        return len(delta.token_ids) + (0 if self._has_started else self._head_value_count)

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        (choice,) = choices
        for _ in self._advance(choice):
            pass
        return self.whole()

    def chunk(self, delta: Delta, to_json: ToJson) -> str:
        self._token_count += len(delta.token_ids)
        return self.write(self._advance(delta), to_json)

    def idle_chunk(self) -> str:
        return self.write(self._start(), event_json) + self.write(self.on_idle(), event_json)

    def last_chunk(self, to_json: ToJson) -> str:
        return self.write(self.on_end(), to_json)

    def error_chunk(self, error: Exception) -> str:
        return self.write(self._start(), event_json) + self.write(self.on_error(error), event_json)

    def write(self, events: Iterable[Event], to_json: ToJson) -> str:
        return "".join(f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events)

    def _start(self) -> Iterator[Event]:
        if not self._has_started:
            self._has_started = True
            yield from self.on_start()

    def _advance(self, delta: Delta) -> Iterator[Event]:
        yield from self._start()
        # A call that is under way ends before any text that shares its delta.
        under_way = set(self._calls)
        for piece in delta.tool_calls:
            if piece.index in under_way:
                yield from self._extend(self._calls[piece.index], piece.arguments)
        if delta.reasoning:
            yield from self._say("reasoning", delta.reasoning)
        if delta.text.strip() or self._is_in("text"):
            yield from self._say("text", self._held_space + delta.text)
            self._held_space = ""
        else:
            # Whitespace around tool calls does not become a block of its own.
            self._held_space += delta.text
        for piece in delta.tool_calls:
            if piece.index not in self._calls:
                yield from self._open("call", piece.id, piece.name)
                self._calls[piece.index] = self.blocks[-1]
                self._held_space = ""
            if piece.index not in under_way:
                yield from self._extend(self._calls[piece.index], piece.arguments)
        if delta.finish_reason is not None:
            if not self._calls and (self._held_space or not self.blocks):
                yield from self._say("text", self._held_space)
            self.ending = delta
            yield from self.on_block_end(self.blocks[-1])

    def _is_in(self, kind: BlockKind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _say(self, kind: BlockKind, text: str) -> Iterator[Event]:
        if not self._is_in(kind):
            yield from self._open(kind)
        yield from self._extend(self.blocks[-1], text)

    def _open(self, kind: BlockKind, call_id: str | None = None, name: str | None = None) -> Iterator[Event]:
        if self.blocks:
            yield from self.on_block_end(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        yield from self.on_block_start(self.blocks[-1])

    def _extend(self, block: Block, piece: str) -> Iterator[Event]:
        if piece:
            block.pieces.append(piece)
            yield from self.on_piece(block, piece)
