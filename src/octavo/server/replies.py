"""Writes a generation's events as OpenAI's replies: one JSON body, or a stream of chunks."""

from __future__ import annotations

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from octavo.outputs import Logprob
from octavo.server.bodies import ChatBody, CompletionBody, GenerationBody
from octavo.server.errors import describe_error
from octavo.server.generation import Delta, Generation
from octavo.server.service import ModelService

# JSON has no infinity. This is what OpenAI and vLLM write for an impossible token.
_LOWEST_LOGPROB = -9999.0
_DONE = "data: [DONE]\n\n"

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _positions(delta: Delta) -> Iterator[tuple[int, dict[int, Logprob]]]:
    return zip(delta.token_ids, delta.logprobs or (), strict=False)


class _OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: ModelService, body: GenerationBody, generation: Generation) -> None:
        self._generation = generation
        self._tokenizer = service.engine.tokenizer
        self._returns_ids = body.return_token_ids
        options = body.stream_options
        self._ends_with_usage = options is not None and options.include_usage
        self._repeats_usage = options is not None and options.include_usage and options.continuous_usage_stats
        self._started_choices: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.body_object,
            "created": int(time.time()),
            "model": service.names[0],
        }
        # What all chunks share is written once.
        self._chunk_head = f'data: {_to_json({**self._head, "object": self.chunk_object})[:-1]},"choices":['

    @abstractmethod
    def _opening(self, choice: int) -> str:
        """The chunk, if any, that comes before a choice's first text."""

    @abstractmethod
    def _content(self, text: str, streamed: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, Any]: ...

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        written = [self._choice(delta, streamed=False) for delta in choices]
        return {**self._head, "choices": written, "usage": self._usage()}

    def chunk(self, delta: Delta) -> str:
        if not (delta.text or delta.finish_reason or delta.logprobs or self._returns_ids):
            return ""
        chunk = self._chunk(_to_json(self._choice(delta, streamed=True)))
        if delta.choice in self._started_choices:
            return chunk
        self._started_choices.add(delta.choice)
        return self._opening(delta.choice) + chunk

    def last_chunk(self) -> str:
        if not self._ends_with_usage:
            return _DONE
        return f'{self._chunk_head}],"usage":{_to_json(self._usage())}}}\n\n{_DONE}'

    def error_chunk(self, error: Exception) -> str:
        return f"data: {_to_json(describe_error(error)[1])}\n\n{_DONE}"

    def _chunk(self, choice: str, more_fields: str = "") -> str:
        if self._repeats_usage:
            more_fields += f',"usage":{_to_json(self._usage())}'
        return f"{self._chunk_head}{choice}]{more_fields}}}\n\n"

    def _choice(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        choice = {
            "index": delta.choice,
            **self._content(delta.text, streamed),
            "logprobs": self._logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.stop_reason
        if self._returns_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self) -> dict[str, Any]:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class CompletionReply(_OpenAIReply):
    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"

    def __init__(self, service: ModelService, body: CompletionBody, generation: Generation) -> None:
        super().__init__(service, body, generation)
        self._text_offsets: dict[int, int] = {}

    def _opening(self, choice: int) -> str:
        return ""

    def _content(self, text: str, streamed: bool) -> dict[str, Any]:
        return {"text": text}

    def _choice(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        choice = super()._choice(delta, streamed)
        if self._returns_ids and delta.choice not in self._started_choices:
            choice["prompt_token_ids"] = self._generation.prompt_token_ids(delta.choice)
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        tokens, logprobs, alternatives, offsets = [], [], [], []
        offset = self._text_offsets.get(delta.choice, 0)
        for token_id, position in _positions(delta):
            tokens.append(self._tokenizer.token_text(token_id))
            logprobs.append(_finite(position[token_id].logprob))
            by_text: dict[str, float] = {}
            for other_id, other in position.items():
                # Parts of characters all read alike. The chosen token comes first, and keeps its place.
                by_text.setdefault(self._tokenizer.token_text(other_id), _finite(other.logprob))
            alternatives.append(by_text)
            offsets.append(offset)
            # A character that spans tokens counts once, at its first byte.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token_id))
        self._text_offsets[delta.choice] = offset
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": alternatives,
            "text_offset": offsets,
        }


class ChatReply(_OpenAIReply):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: ModelService, body: ChatBody, generation: Generation) -> None:
        super().__init__(service, body, generation)
        self._top_count = None if body.top_logprobs == -1 else body.top_logprobs

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        body = super().body(choices)
        if self._returns_ids:
            body["prompt_token_ids"] = self._generation.prompt_token_ids(0)
        return body

    def _opening(self, choice: int) -> str:
        role = {"role": "assistant", "content": ""}
        opening = {"index": choice, "delta": role, "logprobs": None, "finish_reason": None}
        prompt = ""
        if self._returns_ids:
            prompt = f',"prompt_token_ids":{_to_json(self._generation.prompt_token_ids(choice))}'
        return self._chunk(_to_json(opening), prompt)

    def _content(self, text: str, streamed: bool) -> dict[str, Any]:
        if streamed:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = []
        for token_id, position in _positions(delta):
            best = sorted(position.items(), key=lambda item: -item[1].logprob)[: self._top_count]
            entry = self._token_entry(token_id, position[token_id])
            entry["top_logprobs"] = [self._token_entry(*item) for item in best]
            content.append(entry)
        return {"content": content}

    def _token_entry(self, token_id: int, logprob: Logprob) -> dict[str, Any]:
        return {
            "token": self._tokenizer.token_text(token_id),
            "logprob": _finite(logprob.logprob),
            "bytes": list(self._tokenizer.token_bytes(token_id)),
        }
