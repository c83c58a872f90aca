"""Structured output: which tokens may come next, according to llguidance."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from octavo.errors import GenerationError, InvalidRequestError
from octavo.params.structured import FIELD
from octavo.sampling.grammar_source import write_grammar
from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams

_LONGEST_MESSAGE = 600


class Grammar:
    """A compiled constraint, at some place in an output."""

    def __init__(self, matcher: LLMatcher, word_count: int) -> None:
        self._matcher = matcher
        self._word_count = word_count

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self._word_count)

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def allowed_bits(self) -> NDArray[np.int32]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._word_count]
        if self._matcher.is_error():
            raise GenerationError(f"The constraint cannot be followed: {_summary(self._matcher.get_error())}")
        # The model may have logits past the tokenizer's last token, and none of those is allowed.
        return bits if len(bits) == self._word_count else np.pad(bits, (0, self._word_count - len(bits)))

    def accept(self, token_id: int) -> None:
        """A failure shows in the next mask."""
        self._matcher.consume_token(token_id)


class GrammarCompiler:
    """Safe to use from any thread. Compiling frees the GIL."""

    def __init__(self, tokenizer_json: Callable[[], str], vocabulary_size: int, end_token_ids: Collection[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocabulary_size = vocabulary_size
        self._end_token_ids = sorted(end_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def index_vocabulary(self) -> LLTokenizer:
        """Done once. It holds the GIL for some tenths of a second, so a server does it before it serves."""
        with self._lock:
            if self._vocabulary is None:
                try:
                    if not self._end_token_ids:
                        raise ValueError("it has no end token")
                    # Not padded to the model's logits, since ids with no token would take memory too.
                    self._vocabulary = LLTokenizer(self._tokenizer_json(), None, self._end_token_ids)
                except ValueError as error:
                    raise InvalidRequestError(f"This model's output cannot be constrained: {error}.", FIELD) from None
            return self._vocabulary

    def compile(self, constraint: StructuredOutputsParams, reasoning: ReasoningSpan | None = None) -> Grammar:
        vocabulary = self.index_vocabulary()

        def find_special_token(text: str) -> int | None:
            token_ids = vocabulary.tokenize_str(text, parse_special=True)
            return token_ids[0] if len(token_ids) == 1 and vocabulary.is_special_token(token_ids[0]) else None

        try:
            source = write_grammar(constraint, reasoning, find_special_token)
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except Exception as error:  # The reader of GBNF raises no narrower type.
            raise InvalidRequestError(f"The constraint cannot be read: {_summary(str(error))}", FIELD) from None
        # Some faults show only in the first mask. A warning means that a part of the constraint was left out.
        matcher.compute_bitmask()
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise InvalidRequestError(f"The constraint cannot be enforced: {_summary(problem)}", FIELD)
        return Grammar(matcher, -(-self._vocabulary_size // 32))


def _summary(message: str) -> str:
    return " ".join(message.split())[:_LONGEST_MESSAGE]
