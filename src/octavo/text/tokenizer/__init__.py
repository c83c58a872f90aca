"""Text to token ids, and token ids to text or bytes."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tokenizers

from octavo.checkpoints.word_splitting import BYTE_CHARACTERS
from octavo.config.settings import EmbeddedTokenizer
from octavo.errors import InvalidRequestError
from octavo.text.tokenizer.files import (
    add_declared_tokens,
    has_only_tekken,
    load_with_transformers,
    named_special_tokens,
    read_tokenizer,
)
from octavo.text.tokenizer.memory import reserving
from octavo.text.tokenizer.stages import reads_locally

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ID_LIMIT = 2**32
# The most that the library was seen to take for a byte of text (when each is a word), and for an id.
_ENCODING_BYTES, _DECODING_BYTES = 512, 128
# Work above this size is done one call at a time.
_LONG = 2**19
# A long text is encoded in pieces of about this many characters, each with some of the last as its context.
_PIECE, _CONTEXT = 2**16, 2**10
_WORD_END = re.compile(r"(?<=\S)\s|(?<=[^\W\d_])[^\w\s]")
# Decoding fewer ids takes less time than getting the GIL back would.
_MANY_IDS = 2**14
# The library keeps the first 10,000 words that each thread meets, which a client can make 80 MB a thread.
_CACHED_WORDS = 256
_BYTE_OF_CHARACTER = {character: byte for byte, character in BYTE_CHARACTERS.items()}


def require_unicode(text: str, field: str) -> None:
    """JSON and Python can both hold half of a surrogate pair, which no tokenizer takes."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"`{field}` holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not a character. "
            "Remove it, or send both halves of the pair.",
            field,
        ) from None


class Tokenizer:
    """Safe to share between threads."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: dict[str, Any],
        folder: Path | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`settings` has the shape of tokenizer_config.json. `backend` is taken over and changed."""
        # The library's thread pool would spin on the cores that the kernels need.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        backend.no_truncation()
        backend.no_padding()
        if resize_cache := getattr(backend.model, "_resize_cache", None):
            resize_cache(_CACHED_WORDS)
        add_declared_tokens(backend, settings)
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        self.backend = backend
        self.settings = settings
        self.folder = folder
        self._trust_remote_code = trust_remote_code
        self.special_tokens = named_special_tokens(settings)
        if "add_bos_token" in settings or "add_eos_token" in settings:
            self._set_framing_tokens()

        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_token_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._is_byte_level = self._join(["Ã©"]) == "é"
        self._has_byte_tokens = self._join(["<0x41>"]) == "A"
        # SentencePiece writes a space before the first word, and takes it away again when decoding.
        self.drops_leading_space = self._in_context("▁a")[:1] == " " and self._join(["▁a"])[:1] != " "
        self._bytes: dict[int, bytes] = {}
        self._transformers_tokenizer: Any = None
        self._long_turn = threading.Lock()

    @classmethod
    def load(cls, source: EmbeddedTokenizer | Path, trust_remote_code: bool = False) -> Tokenizer:
        if isinstance(source, EmbeddedTokenizer):
            return cls(source.backend, source.settings)
        return cls(*read_tokenizer(source, trust_remote_code), source, trust_remote_code)

    @property
    def eos_token_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.backend.token_to_id(token)

    @property
    def chat_bos(self) -> str:
        """What a chat must start with, whatever its template writes. A GGUF file's template may count on that."""
        is_asked = self.folder is None and self.settings.get("add_bos_token")
        return self.special_tokens.get("bos_token", "") if is_asked else ""

    def framed(self, token_ids: list[int]) -> list[int]:
        """With the special tokens that `encode` adds around a text."""
        sample = self.backend.encode("a")
        inner = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: inner[0]], *token_ids, *sample.ids[inner[-1] + 1 :]]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text, "prompt")
        if len(text) <= 2 * _PIECE or not reads_locally(self.backend):
            return self._ids(text, add_special_tokens)
        token_ids: list[int] = []
        start = skipped = 0
        for cut, context_length in self._cuts(text):
            token_ids += self._ids(text[start:cut])[skipped:]
            start, skipped = cut - _CONTEXT, context_length
        token_ids += self._ids(text[start:])[skipped:]
        return self.framed(token_ids) if add_special_tokens else token_ids

    def encode_all(self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool) -> list[Any]:
        """The library's encodings of texts or pairs, which must be valid Unicode."""
        size = sum(len(part.encode()) for text in texts for part in ((text,) if isinstance(text, str) else text))
        with self._long_turn if size > _LONG else nullcontext(), reserving(size * _ENCODING_BYTES):
            # Only the batch calls free the GIL, and this one computes no offsets.
            return list(self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        known = [token_id for token_id in ids if 0 <= token_id < _ID_LIMIT]
        if len(known) < _MANY_IDS:
            return str(self.backend.decode(known, skip_special_tokens=skip_special_tokens))
        with self._long_turn if len(known) > _LONG else nullcontext(), reserving(len(known) * _DECODING_BYTES):
            return str(self.backend.decode_batch([known], skip_special_tokens=skip_special_tokens)[0])

    def token_text(self, token_id: int) -> str:
        """How a token reads in the middle of a text. Parts of a character read as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. Nothing, for an id that the tokenizer lacks."""
        piece = self._bytes.get(token_id)
        if piece is None:
            piece = self._bytes[token_id] = self._find_bytes(token_id)
        return piece

    def to_json(self) -> str:
        """The text of a tokenizer.json for the tokenizer as it runs, with its added tokens."""
        return str(self.backend.to_str())

    def to_transformers(self) -> Any:
        """The same tokenizer as a Transformers object. The first call imports Transformers."""
        if self._transformers_tokenizer is None:
            self._transformers_tokenizer = self.new_transformers()
        return self._transformers_tokenizer

    def new_transformers(self, **options: Any) -> Any:
        """Like `to_transformers`, but not shared. `options` replace settings of tokenizer_config.json."""
        if self.folder is not None and not has_only_tekken(self.folder):
            return load_with_transformers(self.folder, self._trust_remote_code, **options)
        from transformers import PreTrainedTokenizerFast

        settings = {"chat_template": self.settings.get("chat_template"), **self.special_tokens, **options}
        return PreTrainedTokenizerFast(tokenizer_object=self.backend, **settings)

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        token_ids: list[int] = self.encode_all([text], add_special_tokens)[0].ids
        return token_ids

    def _cuts(self, text: str) -> Iterator[tuple[int, int]]:
        """Positions where later text changes no earlier token, each with the number of tokens in its context."""
        for start in range(_PIECE, len(text) - _PIECE, _PIECE):
            if word_end := _WORD_END.search(text, start, start + _PIECE // 2):
                cut = word_end.start()
                context = self._ids(text[cut - _CONTEXT : cut])
                if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(context)] == context:
                    yield cut, len(context)

    def _set_framing_tokens(self) -> None:
        framing = {
            name: self.special_tokens[name]
            for name in ("bos_token", "eos_token")
            if self.settings.get(f"add_{name}") and name in self.special_tokens
        }
        self.backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[name for name in ("bos_token", "$A", "eos_token") if name in framing or name == "$A"],
            special_tokens=[
                {"id": name, "ids": [self.backend.token_to_id(token)], "tokens": [token]}
                for name, token in framing.items()
            ],
        )

    def _find_bytes(self, token_id: int) -> bytes:
        token: str | None = self.backend.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None
        if token is None:
            return b""
        if self._is_byte_level:
            if all(character in _BYTE_OF_CHARACTER for character in token):
                return bytes(_BYTE_OF_CHARACTER[character] for character in token)
            return token.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return self._in_context(token).encode()

    def _in_context(self, token: str) -> str:
        """Decoders treat the first and the last token specially, so decode this one between two others."""
        closing_length = len(self._join(["a", "a"])) - 1
        return self._join(["a", token, "a"])[1:-closing_length]

    def _join(self, tokens: list[str]) -> str:
        decoder = self.backend.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))
