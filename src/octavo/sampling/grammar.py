"""Structured output: which tokens may come next, according to llguidance."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from time import thread_time
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from octavo.common.limited_subprocess import LimitedSubprocesses, TooCostlyError
from octavo.config.arguments import EngineArgs
from octavo.errors import DeadEndError, InvalidRequestError
from octavo.sampling.grammar_source import write_arguments_grammar, write_call_grammar, write_grammar
from octavo.sampling.grammar_trial import start_matcher, start_trials, summary
from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams
from octavo.sampling_params.schemas import find_mistake
from octavo.sampling_params.structured import FIELD, AnswerOrCalls, CallGrammar, OnlyCalls

# A grammar's first masks are its slowest, so it may run ahead of its allowance by this many tokens' worth.
_TOKENS_IN_RESERVE = 50
_COMPILED_AT_ONCE = 4


class _TimeBudget:
    """The time that the sequences of one request may still take on the engine's thread.

    llguidance's own limits let an ambiguous grammar take longer for each token than for the last, without end.
    """

    def __init__(self, token_ms: float) -> None:
        self._token_ms = token_ms
        self._left_ms = token_ms * _TOKENS_IN_RESERVE
        self.is_spent = False

    def allow_token(self) -> None:
        if self.is_spent:
            raise DeadEndError(
                f"The constraint takes more than {self._token_ms:g} ms a token, which holds up other requests. "
                "Make it simpler or less ambiguous, or raise --max-grammar-ms-per-token."
            )
        self._left_ms = min(self._left_ms + self._token_ms, self._token_ms * _TOKENS_IN_RESERVE)

    def charge(self, started: float) -> None:
        self._left_ms -= 1000 * (thread_time() - started)
        self.is_spent |= self._left_ms < 0


@dataclass(eq=False)
class _Compiled:
    """At the start of the output. Requests with the same constraint share one, so it is only ever copied."""

    # The answer's, and then that of the calls if there may be any. In one grammar, the lexer's longest match would
    # follow either past the point where only the other fits.
    matchers: list[LLMatcher]
    byte_count: int


class Grammar:
    """A compiled constraint, at some position in an output."""

    def __init__(self, start: _Compiled, word_count: int, account: _TimeBudget) -> None:
        self._start = start
        self._word_count = word_count
        self._account = account
        # The matchers that the output still fits. They are copied at first use, so a waiting request holds no copy.
        self._own_matchers: list[LLMatcher] = []

    def copy(self) -> Grammar:
        other = Grammar(self._start, self._word_count, self._account)
        if self._own_matchers:
            started = thread_time()
            other._own_matchers = [matcher.deep_copy() for matcher in self._own_matchers]
            self._account.charge(started)
        return other

    @property
    def byte_count(self) -> int:
        """The memory that its compiled form took in the trial compilation."""
        return self._start.byte_count

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end token can follow."""
        return all(matcher.is_stopped() for matcher in self._matchers())

    def allowed_bits(self) -> NDArray[np.int32]:
        self._account.allow_token()
        started = thread_time()
        matchers = self._matchers()
        masks = [np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._word_count] for matcher in matchers]
        self._account.charge(started)
        masks = [mask for mask, matcher in zip(masks, matchers, strict=True) if not matcher.is_error()]
        if not masks:
            raise DeadEndError(f"The constraint cannot be followed: {summary(matchers[0].get_error())}")
        bits = reduce(np.bitwise_or, masks)
        # The model may have logits past the tokenizer's last token, and none of those is allowed.
        return bits if len(bits) == self._word_count else np.pad(bits, (0, self._word_count - len(bits)))

    def accept(self, token_id: int) -> None:
        """A failure shows in the next mask."""
        started = thread_time()
        matchers = self._matchers()
        fitting = [matcher for matcher in matchers if matcher.consume_token(token_id)]
        # An answer that admits any text would otherwise free a call's arguments from their schema.
        if len(fitting) > 1 and fitting[-1].get_capture(CallGrammar.CAPTURE) is not None:
            del fitting[:-1]
        self._own_matchers = fitting or matchers
        self._account.charge(started)

    def _matchers(self) -> list[LLMatcher]:
        if not self._own_matchers:
            self._own_matchers = [matcher.deep_copy() for matcher in self._start.matchers]
        return self._own_matchers


class _Index(NamedTuple):
    vocabulary: LLTokenizer
    trials: LimitedSubprocesses

    def split_tag(self, text: str) -> list[str | int]:
        """Its plain text, and the ids of its special tokens."""
        parts: list[str | int] = []
        for token_id in filter(
            self.vocabulary.is_special_token, self.vocabulary.tokenize_str(text, parse_special=True)
        ):
            before, token, after = text.partition(self.vocabulary.decode_str([token_id]))
            # A character that the vocabulary lacks reads as a special token too.
            if token:
                parts += [before, token_id]
                text = after
        return [part for part in (*parts, text) if part != ""]

    def run_trial(self, step: str, text: str | list[str], verb: str) -> Any:
        try:
            result, problem = self.trials.run(step, text)
        except TooCostlyError as error:
            result, problem = None, f"{error}. Make it smaller, or its chains of references shorter."
        _refuse(verb, problem)
        return result

    def compile(self, source: str, is_lenient: bool = False) -> _Compiled:
        byte_count = self.run_trial("compile_leniently" if is_lenient else "compile", source, "enforced")
        matcher, problem = start_matcher(self.vocabulary, source, is_lenient)
        _refuse("enforced", problem)
        return _Compiled([matcher], byte_count)


class GrammarCompiler:
    """Safe to use from any thread. Compiling frees the GIL."""

    def __init__(
        self,
        tokenizer_json: Callable[[], str],
        vocabulary_size: int,
        end_token_ids: Collection[int],
        max_schema_depth: int = EngineArgs.max_schema_depth,
        token_ms: float = EngineArgs.max_grammar_ms_per_token,
    ) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocabulary_size = vocabulary_size
        self._end_token_ids = sorted(end_token_ids)
        self._max_schema_depth = max_schema_depth
        self._token_ms = token_ms
        self._lock = threading.Lock()
        self._index: _Index | None = None
        self._turns = threading.Semaphore(_COMPILED_AT_ONCE)
        # Nothing is kept longer than the last request that uses it.
        self._in_use: WeakValueDictionary[bytes, _Compiled] = WeakValueDictionary()

    def index_vocabulary(self) -> _Index:
        """Done once. It holds the GIL for some tenths of a second, so a server does it before it serves."""
        with self._lock:
            if self._index is None:
                try:
                    if not self._end_token_ids:
                        raise ValueError("it has no end token")
                    # Not padded to the model's logits, since ids with no token would take memory too.
                    vocabulary = LLTokenizer(self._tokenizer_json(), None, self._end_token_ids)
                except ValueError as error:
                    raise InvalidRequestError(f"This model's output cannot be constrained: {error}.", FIELD) from None
                special_ids = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
                special_tokens = [(token_id, vocabulary.decode_str([token_id])) for token_id in special_ids]
                trials = LimitedSubprocesses(
                    start_trials, vocabulary.vocab_size, special_tokens, self._end_token_ids[0]
                )
                self._index = _Index(vocabulary, trials)
            return self._index

    def compile(self, constraint: StructuredOutputsParams, reasoning: ReasoningSpan | None = None) -> Grammar:
        if _is_deeper(constraint.json, self._max_schema_depth):
            raise InvalidRequestError(
                f"The schema is nested more than {self._max_schema_depth} deep. Flatten it with $ref, or raise "
                "--max-schema-depth.",
                FIELD,
            )
        key = hashlib.sha256(repr((constraint, reasoning)).encode()).digest()
        compiled = self._in_use.get(key)
        if compiled is None:
            with self._turns:
                compiled = self._in_use[key] = self._in_use.get(key) or self._compile(constraint, reasoning)
        return Grammar(compiled, -(-self._vocabulary_size // 32), _TimeBudget(self._token_ms))

    def _compile(self, constraint: StructuredOutputsParams, reasoning: ReasoningSpan | None) -> _Compiled:
        index = self.index_vocabulary()
        _refuse("enforced", find_mistake(constraint.json or {}))
        lark = None if constraint.grammar is None else index.run_trial("translate", constraint.grammar, "read")
        try:
            source = write_grammar(constraint, lark, reasoning, index.split_tag)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The constraint cannot be read: {summary(str(error))}", FIELD) from None
        if isinstance(constraint, OnlyCalls):
            index.run_trial("compile", source, "enforced")
            are_kept = [True] * len(constraint.calls.tools)
            return index.compile(
                write_call_grammar(constraint.calls, are_kept, reasoning, index.split_tag, False), True
            )
        answer = index.compile(source)
        if not isinstance(constraint, AnswerOrCalls):
            return answer
        calls = self._compile_calls(index, constraint.calls, reasoning)
        return _Compiled(answer.matchers + calls.matchers, answer.byte_count + calls.byte_count)

    def _compile_calls(self, index: _Index, calls: CallGrammar, reasoning: ReasoningSpan | None) -> _Compiled:
        """A schema that cannot be enforced is replaced by its fallback, as all are if together they cost too much."""

        def attempt(are_kept: list[bool]) -> _Compiled:
            return index.compile(write_call_grammar(calls, are_kept, reasoning, index.split_tag, True), True)

        are_shallow = [not _is_deeper(tool.schema, self._max_schema_depth) for tool in calls.tools]
        with suppress(InvalidRequestError):
            return attempt(are_shallow)
        with suppress(InvalidRequestError):
            sources = [write_arguments_grammar(calls, tool, index.split_tag) for tool in calls.tools]
            compiles = index.run_trial("screen", sources, "enforced")
            return attempt(list(map(all, zip(are_shallow, compiles, strict=True))))
        return attempt([False] * len(calls.tools))


def _refuse(verb: str, problem: str | None) -> None:
    if problem:
        raise InvalidRequestError(f"The constraint cannot be {verb}: {problem}", FIELD)


def _is_deeper(schema: Any, depth: int) -> bool:
    level = [] if schema is None else [schema]
    while level and depth:
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        depth -= 1
    return bool(level)
