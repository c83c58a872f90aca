"""Keeps a grammar's faults from the step that it shares with other sequences."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from octavo.errors import GenerationError

if TYPE_CHECKING:
    from octavo.sampling.grammar import Grammar

T = TypeVar("T")


class GuardedGrammar:
    """Whatever the grammar raises, and wherever, comes out of the next `allowed_bits` as a `GenerationError`."""

    def __init__(self, grammar: Grammar, failure: GenerationError | None = None) -> None:
        self._grammar = grammar
        self._failure = failure

    def copy(self) -> GuardedGrammar:
        other = GuardedGrammar(self._grammar, self._failure)
        other._grammar = other._attempt(self._grammar.copy) or self._grammar
        return other

    @property
    def is_complete(self) -> bool:
        return bool(self._attempt(lambda: self._grammar.is_complete))

    def allowed_bits(self) -> NDArray[np.int32]:
        bits = self._attempt(self._grammar.allowed_bits)
        if bits is None:
            assert self._failure is not None
            raise copy.copy(self._failure)
        return bits

    def accept(self, token_id: int) -> None:
        self._attempt(lambda: self._grammar.accept(token_id))

    def _attempt(self, call: Callable[[], T]) -> T | None:
        if self._failure is not None:
            return None
        try:
            return call()
        except GenerationError as error:
            self._failure = error.with_traceback(None)
        except KeyboardInterrupt:
            raise
        # A panic in Rust is no `Exception`.
        except BaseException as error:
            self._failure = GenerationError(f"The constraint failed: {type(error).__name__}: {error}")
        return None
