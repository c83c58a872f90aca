"""Writes a generation as Ollama's replies: one JSON body, or a line of JSON for each event."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from octavo.outputs import RequestStateStats
from octavo.server.errors import describe_error, ollama_error
from octavo.server.http.json_writing import ToJson, event_json
from octavo.server.ollama.bodies import GenerationBody, OllamaChatBody
from octavo.server.openai.logprobs import LogprobWriter
from octavo.server.openai.translation import arguments_object
from octavo.server.serving.generation import Delta, Generation, join_deltas
from octavo.server.serving.served_model import ServedModel

STREAM_TYPE = b"application/x-ndjson"
_VALUES_AN_EVENT, _VALUES_A_LOGPROB = 16, 4


@dataclass
class Clock:
    arrived_at: float = field(default_factory=time.monotonic)
    load_seconds: float = 0.0

    def durations(self) -> dict[str, int]:
        total = time.monotonic() - self.arrived_at
        return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(self.load_seconds)}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def event(body: GenerationBody, name: str, text: str = "", **others: Any) -> dict[str, Any]:
    """`others` are the message's optional fields. Ollama leaves out the empty ones."""
    head = {"model": name, "created_at": timestamp(time.time())}
    others = {key: value for key, value in others.items() if value}
    if isinstance(body, OllamaChatBody):
        return {**head, "message": {"role": "assistant", "content": text, **others}, "done": False}
    return {**head, "response": text, **others, "done": False}


class OllamaReply:
    def __init__(self, model: ServedModel, body: GenerationBody, generation: Generation, clock: Clock) -> None:
        self._body, self._generation, self._clock = body, generation, clock
        self._name = body.model or model.names[0]
        self._logprobs = LogprobWriter(model.engine.text_tokenizer, writes_ids=False)
        # A call goes out whole, so its pieces wait for the end.
        self._with_calls: list[Delta] = []
        self._finish_reason: str | None = None

    def value_count(self, delta: Delta) -> int:
        a_token = 1 + self._body.logprobs * _VALUES_A_LOGPROB * (1 + self._body.top_logprobs)
        return _VALUES_AN_EVENT + a_token * len(delta.token_ids)

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        (choice,) = choices
        return self._event(choice) | self._ending()

    def chunk(self, delta: Delta, to_json: ToJson) -> str:
        written = self._event(delta)
        is_empty = not (delta.text or delta.reasoning or delta.logprobs or (delta.finish_reason and self._with_calls))
        return "" if is_empty else f"{to_json(written)}\n"

    def idle_chunk(self) -> str:
        return f"{event_json(event(self._body, self._name))}\n"

    def last_chunk(self, to_json: ToJson) -> str:
        return f"{to_json(event(self._body, self._name) | self._ending())}\n"

    def error_chunk(self, error: Exception) -> str:
        return f"{event_json(ollama_error(describe_error(error)[1]))}\n"

    def _event(self, delta: Delta) -> dict[str, Any]:
        self._finish_reason = delta.finish_reason
        if delta.tool_calls:
            self._with_calls.append(delta)
        calls = self._calls() if delta.finish_reason else None
        written = event(self._body, self._name, delta.text, thinking=delta.reasoning, tool_calls=calls)
        if delta.logprobs:
            written["logprobs"] = self._logprobs.for_chat(delta.token_ids, delta.logprobs, self._body.top_logprobs)[
                "content"
            ]
        return written

    def _calls(self) -> list[dict[str, Any]]:
        pieces = [piece for whole in join_deltas(self._with_calls) for piece in whole.tool_calls]
        calls = [(piece, arguments_object(piece.arguments)) for piece in pieces]
        # Clients run every call that they get, so one that the length limit has cut short is left out.
        if calls and self._finish_reason == "length" and (not pieces[-1].arguments or "INVALID_JSON" in calls[-1][1]):
            calls.pop()
        return [
            {"id": piece.id, "function": {"index": piece.index, "name": piece.name, "arguments": arguments}}
            for piece, arguments in calls
        ]

    def _ending(self) -> dict[str, Any]:
        usage, times = self._generation.usage, self._generation.times or RequestStateStats()
        return {
            "done": True,
            "done_reason": "length" if self._finish_reason == "length" else "stop",
            **self._clock.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": _nanoseconds(times.first_token_ts - times.scheduled_ts),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(times.last_token_ts - times.first_token_ts),
        }


def _nanoseconds(seconds: float) -> int:
    """Clients divide by it."""
    return max(1, round(seconds * 1e9))
