"""The tokens of a GGUF file: their texts, their types, and which of them have a part to play."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any

from octavo.checkpoints.gguf.end_tokens import CONTROL_ENDS, certain_ends
from octavo.checkpoints.gguf.header import Metadata, damaged

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
# Transformers' name -> the file's. The misspelling is the format's.
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENCODER_NAMED = {"cls_token": "cls", "sep_token": "seperator", "mask_token": "mask"}
# By `tokenizer.ggml.model`.
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "cls": 101, "seperator": 102},
    "t5": {"unknown": 2},
}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Special in Gemma 4's own tokenizer. The converter makes them ordinary, so that llama.cpp prints them.
_GEMMA4_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


class Tokens:
    """A file with no vocabulary has no texts, but may still declare its end tokens."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._model = metadata.get("tokenizer.ggml.model", str, "none")
        self.texts = metadata.get_list("tokenizer.ggml.tokens", str, [])
        self.types: list[int] = for_each_token(metadata, "token_type", len(self.texts), NORMAL)
        if self._model == "bert":
            self.texts = list(map(_as_word_piece, self.texts, self.types))
        self._ends = certain_ends(self.texts)
        self._declared_ends = {token_id for key in _END_KEYS if (token_id := self._find_id(key)) is not None}
        # Ollama lists them all.
        self._declared_ends.update(metadata.get_list("tokenizer.ggml.eos_token_ids", int, []))
        controls = self._ends.union(_GEMMA4_MARKERS if self._model == "gemma4" else ())
        for index, text in enumerate(self.texts):
            if text in controls or (index in self._declared_ends and self.types[index] == USER_DEFINED):
                self.types[index] = CONTROL

    @property
    def end_ids(self) -> list[int]:
        ends = self._ends | CONTROL_ENDS
        by_text = (index for index, kind in enumerate(self.types) if kind == CONTROL and self.texts[index] in ends)
        return sorted({*self._declared_ends, *by_text})

    @cached_property
    def named(self) -> dict[str, str]:
        """Such as `{"bos_token": "<s>"}`."""
        keys = _NAMED | _ENCODER_NAMED if self.is_for_encoder else _NAMED
        ids = {name: self._find_id(key) for name, key in keys.items()}
        return {name: self.texts[token_id] for name, token_id in ids.items() if token_id is not None}

    @property
    def is_for_encoder(self) -> bool:
        prefix = self._metadata.get("general.architecture", str, "")
        return self._model == "bert" or self._metadata.values.get(f"{prefix}.attention.causal") is False

    @cached_property
    def count(self) -> int:
        """The fillers that pad the list to the embedding's size are no text."""
        count = len(self.texts)
        while count and self.types[count - 1] == UNUSED and self.texts[count - 1] not in self.named.values():
            count -= 1
        return count

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.texts, range(self.count), strict=False))

    def require_id(self, *names: str) -> int:
        """Of the first of these named tokens that the file has."""
        for name in names:
            if name in self.named:
                return self.ids[self.named[name]]
        key = (_NAMED | _ENCODER_NAMED)[names[0]]
        raise damaged(self._metadata.file, f"tokenizer.ggml.{key}_token_id is missing or outside the vocabulary")

    def _find_id(self, key: str) -> int | None:
        """As in llama.cpp, an id outside the vocabulary gives way to the default."""
        ids = (self._metadata.find(f"tokenizer.ggml.{key}_token_id", int), _DEFAULT_IDS.get(self._model, {}).get(key))
        count = len(self.texts) or sys.maxsize
        return next((token_id for token_id in ids if token_id is not None and 0 <= token_id < count), None)


def for_each_token(metadata: Metadata, key: str, count: int, default: float) -> list[Any]:
    values = metadata.get_list(f"tokenizer.ggml.{key}", type(default), [default] * count)
    if len(values) < count:
        raise damaged(metadata.file, f"tokenizer.ggml.{key} has {len(values):,} entries for {count:,} tokens")
    return values[:count]


def _as_word_piece(text: str, kind: int) -> str:
    """The converter marks the pieces that start a word, and not those that continue one."""
    if text.startswith("▁") and kind != CONTROL:
        return text[1:]
    return text if kind == CONTROL or (text.startswith("[") and text.endswith("]")) else f"##{text}"
