"""Compiles a grammar in a limited subprocess first, to find out whether it is safe to compile in the server.

llguidance follows references by recursion, and some grammars take minutes and gigabytes in spite of its limits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from octavo.config.machine import release_free_memory

_LONGEST_MESSAGE = 600


def start_matcher(vocabulary: LLTokenizer, source: str, is_lenient: bool = False) -> tuple[LLMatcher, str]:
    """The matcher, and why it cannot be used, if so."""
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    # Some faults show only in the first mask.
    matcher.compute_bitmask()
    # A warning means that a part of the constraint was left out.
    return matcher, summary(matcher.get_error() or ("" if is_lenient else " ".join(matcher.get_grammar_warnings())))


def summary(message: str) -> str:
    return " ".join(message[: 10 * _LONGEST_MESSAGE].split())[:_LONGEST_MESSAGE]


class _ByteVocabulary:
    """The model's special tokens at their ids, and then a token for each byte. It is indexed in no time."""

    bos_token_id = None

    def __init__(self, size: int, special_tokens: list[tuple[int, str]], end_token_id: int) -> None:
        self._first_byte = size
        self.eos_token_id = end_token_id
        self.special_token_ids = [token_id for token_id, _ in special_tokens]
        self.tokens = [b""] * size + [bytes([byte]) for byte in range(256)]
        for token_id, text in special_tokens:
            self.tokens[token_id] = text.encode()

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


def start_trials(*description: Any) -> Callable[[str, Any], tuple[Any, str]]:
    """The job gives a result and a fault.

    For `translate` and a grammar the result is Lark. For `screen` and a list of sources it is whether each compiles.
    For `compile` or `compile_leniently` and a source it is the bytes that it takes.
    """
    vocabulary = LLTokenizer(TokenizerWrapper(_ByteVocabulary(*description)))
    process = psutil.Process()

    def job(step: str, text: Any) -> tuple[Any, str]:
        try:
            if step == "translate":
                return any_to_lark(text), ""
            if step == "screen":
                return [not start_matcher(vocabulary, source, is_lenient=True)[1] for source in text], ""
            release_free_memory()
            bytes_before = process.memory_info().rss
            _matcher, problem = start_matcher(vocabulary, text, step == "compile_leniently")
            return max(0, process.memory_info().rss - bytes_before), problem
        except (MemoryError, RecursionError):
            raise
        except Exception as error:  # The reader of GBNF raises no narrower type.
            return None, summary(str(error)) or type(error).__name__

    return job
