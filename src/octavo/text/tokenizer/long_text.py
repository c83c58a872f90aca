"""Finds out that a text is far too long, or which part of it truncation keeps, without tokenising all of it."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Literal

from octavo.config.settings import EngineConfig
from octavo.errors import ContextLengthError, InvalidRequestError
from octavo.text.tokenizer import Tokenizer, require_unicode
from octavo.text.tokenizer.literals import ChatPrompt, LiteralEncoder
from octavo.text.tokenizer.stages import reads_locally, swallows_space

_DEFAULT_MAX_CHARS = 4_000_000
_MAX_CHARS_A_TOKEN = 16
# A shorter text is tokenised whole, so that its refusal can give its length. So is one that is likely to fit.
_MODERATE_CHARS = 2**17
_USUAL_CHARS_A_TOKEN = 8
_SMALLEST_PIECE, _LARGEST_PIECE = 2**12, 2**16
# What a cut may add to the tokens of a piece, besides those of an added token or an unknown word that it breaks.
_EDGE_TOKENS = 16
# Pre-tokenisers start a new word here, whatever came before.
_WORD_END = re.compile(r"(?<=[^\W\d_])[ \n，。]")
_SPACE_RUN = re.compile(r"\s{2,}")


class LongTexts:
    """Safe to share between threads.

    A text is counted in pieces. Tokens depend only on the text near them, apart from an unknown word, which is one
    token however long, and whitespace that is swallowed. A piece counts for half of its tokens, less what those and
    its cut edges could have added, so the sum stays below the whole text's count.
    """

    def __init__(self, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self._tokenizer = tokenizer
        self._context = config.max_model_len
        default = max(_DEFAULT_MAX_CHARS, _MAX_CHARS_A_TOKEN * self._context)
        self.max_chars = config.arguments.max_prompt_chars or default
        self._moderate_chars = max(_MODERATE_CHARS, _USUAL_CHARS_A_TOKEN * self._context)

        backend = tokenizer.backend
        added = backend.get_added_tokens_decoder().values()
        longest_added = max((len(token.content.encode()) for token in added), default=0)
        self._slack = 2 * (_EDGE_TOKENS + longest_added + getattr(backend.model, "max_input_chars_per_word", 0))
        self._can_count = reads_locally(backend)
        self._swallows_space = swallows_space(backend)

    def is_moderate(self, text: str) -> bool:
        return len(text) <= self._moderate_chars

    def cannot_fit(self, text: str) -> bool:
        """True only if the text has more tokens than the context. False for any text of moderate length."""
        return not self.is_moderate(text) and len(self.shortened(text, self._context, "right")) < len(text)

    def shortened(self, text: str, count: int, cut_side: Literal["left", "right"]) -> str:
        """A part with well over `count` tokens, or else the whole text.

        The `count` tokens at its uncut end are the whole text's, unless the cut falls in a stretch with no word's end.
        """
        size = min(_LARGEST_PIECE, max(_SMALLEST_PIECE, 2 * _USUAL_CHARS_A_TOKEN * count))
        if not self._can_count or len(text) <= max(2 * size, _USUAL_CHARS_A_TOKEN * count):
            return text
        read = sure_count = 0
        while sure_count <= count:
            if read + size >= min(len(text), self.max_chars):
                return text
            start = read if cut_side == "right" else len(text) - read - size
            sure_count += self._sure_count(text[start : start + size])
            read, size = read + size, min(2 * size, _LARGEST_PIECE)
        reach = min(_LARGEST_PIECE, self.max_chars - read)
        if cut_side == "right":
            end = _WORD_END.search(text, read, read + reach)
            return text[: end.start() if end else read]
        start = len(text) - read
        ends = [end.start() for end in _WORD_END.finditer(text, max(0, start - reach), start)]
        return text[ends[-1] if ends else start :]

    def check_size(self, text: str, field: str) -> None:
        if len(text) > self.max_chars:
            raise InvalidRequestError(
                f"`{field}` has a text of {len(text):,} characters, and at most {self.max_chars:,} are tokenised. "
                "Shorten it, or raise --max-prompt-chars.",
                field,
            )

    def encode(self, prompt: str | ChatPrompt, add_special_tokens: bool, field: str) -> list[int]:
        """All of a prompt's tokens, whether or not they fit the context."""
        prompt = ChatPrompt(prompt) if isinstance(prompt, str) else prompt
        self.check_size(prompt.text, field)
        require_unicode(prompt.text, field)
        if prompt.literal_offsets:
            return self._literals.encode(prompt, add_special_tokens)
        return self._tokenizer.encode(prompt.text, add_special_tokens)

    def encode_prompt(
        self,
        prompt: str | ChatPrompt,
        add_special_tokens: bool,
        field: str,
        keep: int | None,
        cut_side: Literal["left", "right"],
    ) -> list[int]:
        """Enough of a prompt's tokens to truncate them to `keep`. With None, all."""
        prompt = ChatPrompt(prompt) if isinstance(prompt, str) else prompt
        text = prompt.text
        if keep is not None and keep <= self._context:
            if not self.is_moderate(text):
                require_unicode(text, field)
                part = self.shortened(text, keep, cut_side)
                start = len(text) - len(part) if cut_side == "left" else 0
                prompt = ChatPrompt(part, [offset - start for offset in prompt.literal_offsets])
        elif self.cannot_fit(text):
            raise ContextLengthError(
                f"This model's maximum context length is {self._context} tokens, but the prompt has far more, in "
                f"{len(text):,} characters. Shorten the prompt, or raise max_model_len.",
                field,
            )
        return self.encode(prompt, add_special_tokens, field)

    @cached_property
    def _literals(self) -> LiteralEncoder:
        return LiteralEncoder(self._tokenizer)

    def _sure_count(self, piece: str) -> int:
        if self._swallows_space:
            piece = _SPACE_RUN.sub(" ", piece)
        # Lone surrogates are left to the check of the whole text.
        token_ids = self._tokenizer.encode(piece.encode(errors="replace").decode(), add_special_tokens=False)
        return max(0, len(token_ids) - self._slack) // 2
