"""Reads one streamed reply, and notes when its tokens came."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from octavo.cli.terminal import printable

_ERROR_CHARACTERS = 300


@dataclass
class Reply:
    """Times are in seconds, on one clock for all replies."""

    start_time: float
    # When its last bytes came, or it failed.
    end_time: float
    # Of each chunk that brought tokens.
    token_times: list[float] = field(default_factory=list)
    finish_time: float | None = None
    texts: list[str] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    # None, if the server does not say.
    cached_tokens: int | None = None
    error: str = ""
    _has_usage: bool = False
    _is_done: bool = False
    _unfinished_line: bytes = b""

    def take(self, data: bytes, now: float) -> None:
        self.end_time = now
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            # llama.cpp has sent errors under a field of their own.
            if line.startswith(b"error:"):
                self.fail(f"The stream held an error: {line[6:].decode(errors='replace')}")
            elif line.startswith(b"data:"):
                try:
                    self._take_event(line[5:].strip(), now)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    self.fail(f"A chunk is not in OpenAI's format: {line.decode(errors='replace')}")

    def close(self) -> None:
        self.take(b"\n", self.end_time)
        if self.finish_time is None and not self._is_done:
            self.fail("The reply was no stream, or ended before its last chunk.")
        elif not self._has_usage:
            self.fail("The server sent no usage, so tokens cannot be counted. It must support `stream_options`.")
        elif not self.token_times:
            self.fail("The stream held no token.")

    def fail(self, cause: str) -> None:
        """The first cause stays."""
        self.error = self.error or printable(" ".join(cause.split()))[:_ERROR_CHARACTERS]

    @property
    def last_token_time(self) -> float:
        """Tokens with no text, such as the last, may show only in the chunk that ends the choice."""
        return max(self.token_times[-1], self.finish_time or 0.0)

    def _take_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._is_done = True
            return
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            self.fail(f"The stream held an error: {data.decode(errors='replace')}")
            return
        if choices := event.get("choices"):
            self._take_choice(choices[0], now)
        if usage := event.get("usage"):
            self.input_tokens, self.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            self.cached_tokens, self._has_usage = None if cached is None else int(cached), True

    def _take_choice(self, choice: dict[str, Any], now: float) -> None:
        delta, ending = choice.get("delta") or {}, choice.get("finish_reason")
        text = choice.get("text") or delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
        if text:
            self.texts.append(str(text))
        # A chunk with only the role may be sent before the prompt is read, and one with only the ending
        # follows the last token at once. Neither is a token's time, unless there is no other.
        is_token = not self.token_times if ending else "text" in choice
        if is_token or text or delta.get("tool_calls"):
            self.token_times.append(now)
        if ending:
            self.finish_time = now
        if ending in ("error", "abort"):
            self.fail(f"The server ended the reply with the reason `{ending}`.")
