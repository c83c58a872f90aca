"""Writes logprobs in the three forms that replies have: of completions, of chat, and of a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from octavo.outputs import Logprob, PromptLogprobs
from octavo.text.tokenizer import Tokenizer

# JSON has no infinity. This is what OpenAI and vLLM write for an impossible token.
_LOWEST_LOGPROB = -9999.0

Positions = Sequence[dict[int, Logprob] | None]


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _text_or_bytes(piece: bytes) -> str:
    """Parts of characters would all decode alike, so they are written as in OpenAI's completions."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(chr(byte) if 32 <= byte < 127 else f"\\x{byte:02x}" for byte in piece)


def write_prompt_logprobs(positions: PromptLogprobs | None) -> list[dict[str, Any] | None]:
    return [
        None
        if position is None
        else {
            str(token_id): {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token_id, entry in position.items()
        }
        for position in positions or ()
    ]


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, writes_ids: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._name = _id_name if writes_ids else tokenizer.token_text
        self._exact_name = _id_name if writes_ids else lambda token_id: _text_or_bytes(tokenizer.token_bytes(token_id))

    def width(self, token_ids: Sequence[int]) -> int:
        """The length in characters. A character that spans tokens counts once, at its first byte."""
        return sum(byte & 0xC0 != 0x80 for token_id in token_ids for byte in self._token_bytes(token_id))

    def for_completion(self, token_ids: Sequence[int], positions: Positions, offset: int) -> dict[str, Any]:
        """`offset` is the first token's position in the text. It is negative if the text lacks the first tokens."""
        written: dict[str, Any] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, position in zip(token_ids, positions, strict=True):
            by_name: dict[str, float] = {}
            for other_id, other in (position or {}).items():
                # A byte's token may spell the same as another. The chosen token comes first, so it keeps its name.
                name = self._exact_name(other_id)
                by_name[_id_name(other_id) if name in by_name else name] = _finite(other)
            written["tokens"].append(self._exact_name(token_id))
            written["token_logprobs"].append(_finite(position[token_id]) if position else None)
            written["top_logprobs"].append(by_name or None)
            written["text_offset"].append(max(offset, 0))
            offset += self.width((token_id,))
        return written

    def for_chat(
        self, token_ids: Sequence[int], positions: Sequence[dict[int, Logprob]], top_count: int | None
    ) -> dict[str, Any]:
        content = []
        for token_id, position in zip(token_ids, positions, strict=True):
            best = sorted(position.items(), key=lambda item: -item[1].logprob)[:top_count]
            entry = self._chat_entry(token_id, position[token_id])
            entry["top_logprobs"] = [self._chat_entry(*item) for item in best]
            content.append(entry)
        return {"content": content}

    def _chat_entry(self, token_id: int, entry: Logprob) -> dict[str, Any]:
        return {"token": self._name(token_id), "logprob": _finite(entry), "bytes": list(self._token_bytes(token_id))}
