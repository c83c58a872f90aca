"""A running generation as a stream of events. Every protocol builds its replies, streamed or not, on them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from octavo.engine.async_llm import AsyncLLM
from octavo.engine.input_processor import Request
from octavo.engine.thread_pools import ThreadPools
from octavo.errors import GenerationError
from octavo.outputs import FinishReason, PromptLogprobs, RequestStateStats, SampleLogprobs
from octavo.text.reply_plan import ReplyParser, ReplyPlan, ToolCallPiece
from octavo.text.tokenizer import Tokenizer

# Deltas that are ready, and writes that fit their buffer, never give the event loop a turn.
_DELTAS_A_TURN = 128
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A choice's last delta has the finish reason."""

    choice: int
    # Without the reasoning and the tool calls. The token ids and the logprobs cover all three.
    text: str
    token_ids: list[int]
    logprobs: SampleLogprobs | None
    finish_reason: FinishReason | Literal["tool_calls"] | None
    stop_reason: int | str | None
    reasoning: str = ""
    tool_calls: list[ToolCallPiece] = field(default_factory=list)


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    # A part of the completion tokens.
    reasoning_tokens: int = 0


class _ReasoningCounter:
    """Counts the tokens that hold a part of the reasoning or of its tags."""

    def __init__(self, tokenizer: Tokenizer, skips_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped_ids = tokenizer.special_token_ids if skips_special_tokens else frozenset()
        self._waiting: deque[int] = deque()
        # In characters of the reply, where the first waiting token starts.
        self._offset = 0

    def count(self, token_ids: Sequence[int], ranges: Iterable[tuple[int, int]]) -> int:
        self._waiting += token_ids
        counted = 0
        for start, end in ranges:
            while self._waiting and self._offset < end:
                if (token_id := self._waiting.popleft()) not in self._skipped_ids:
                    self._offset += len(self._token_bytes(token_id).translate(None, _CONTINUATION_BYTES))
                counted += self._offset > start
        return counted


@dataclass(slots=True)
class _ChoiceReader:
    """Splits one choice's text into content, reasoning and tool calls."""

    parser: ReplyParser
    counter: _ReasoningCounter | None
    has_called: bool = False

    def read(self, delta: Delta, usage: Usage) -> None:
        parsed = self.parser.feed(delta.text, is_last=delta.finish_reason is not None)
        # A call that was cut short cannot fit its schema, and then the finish reason says why it is missing.
        if parsed.fault and delta.finish_reason == "stop":
            raise GenerationError(parsed.fault)
        delta.text, delta.reasoning, delta.tool_calls = parsed.content, parsed.reasoning, parsed.tool_calls
        self.has_called = self.has_called or bool(parsed.tool_calls)
        # A call that the length limit cut short keeps "length", so that no client runs half of it.
        if self.has_called and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        if self.counter is not None:
            usage.reasoning_tokens += self.counter.count(delta.token_ids, parsed.reasoning_ranges)


class Generation:
    """Validated prompts, which start when `events` is iterated. Choices are numbered across prompts."""

    def __init__(
        self, engine: AsyncLLM, call_id: str, requests: list[Request], plan: ReplyPlan | None, pools: ThreadPools
    ) -> None:
        self._engine = engine
        self._requests = requests
        self._plan = plan
        self._checks_calls = plan is not None and plan.checks_calls
        self._pools = pools
        self._readers: dict[int, _ChoiceReader | None] = {}
        self.params = requests[0].params
        self._choices_per_prompt = self.params.n
        self._prompt_logprobs: list[PromptLogprobs | None] = [None] * len(requests)
        # The client may have chosen it.
        self.id = call_id
        self.adapter_name = None if requests[0].lora_request is None else requests[0].lora_request.lora_name
        # Up to date with the last event.
        self.usage = Usage(sum(len(request.prompt_token_ids) for request in requests))
        self.times: RequestStateStats | None = None

    def prompt_token_ids(self, choice: int) -> list[int]:
        return self._requests[choice // self._choices_per_prompt].prompt_token_ids

    def first_choices(self) -> range:
        """One of each prompt."""
        return range(0, len(self._requests) * self._choices_per_prompt, self._choices_per_prompt)

    def prompt_text(self, choice: int) -> str:
        """The prompt as the model saw it."""
        request = self._requests[choice // self._choices_per_prompt]
        if request.prompt is None or request.params.truncate_prompt_tokens is not None:
            return self._engine.text_tokenizer.decode(request.prompt_token_ids)
        return request.prompt

    def prompt_logprobs(self, choice: int) -> PromptLogprobs | None:
        """Known from the choice's first event on, if they were asked for."""
        return self._prompt_logprobs[choice // self._choices_per_prompt]

    async def events(self) -> AsyncGenerator[Delta, None]:
        """The text as the model wrote it, for `parse`. Closing or cancelling this aborts whatever still runs."""
        prompt_indices = {request.request_id: prompt_index for prompt_index, request in enumerate(self._requests)}
        cached = [0] * len(prompt_indices)
        usage, count = self.usage, 0
        async with aclosing(self._engine.run(self._requests)) as outputs:
            async for output in outputs:
                prompt_index = prompt_indices[output.request_id]
                usage.cached_tokens += output.num_cached_tokens - cached[prompt_index]
                cached[prompt_index] = output.num_cached_tokens
                self.times = output.metrics
                if output.prompt_logprobs is not None:
                    self._prompt_logprobs[prompt_index] = output.prompt_logprobs
                for completion in output.outputs:
                    usage.completion_tokens += len(completion.token_ids)
                    count += 1
                    if count % _DELTAS_A_TURN == 0:
                        await asyncio.sleep(0)
                    delta = Delta(
                        prompt_index * self._choices_per_prompt + completion.index,
                        completion.text,
                        completion.token_ids,
                        completion.logprobs,
                        completion.finish_reason,
                        completion.stop_reason,
                    )
                    if self._checks_calls:
                        # The check at the end of a choice waits for a subprocess, which `parse` must not.
                        split = partial(self._split, delta)
                        delta = await self._pools.run("slow", split) if delta.finish_reason else split()
                    yield delta

    def parse(self, delta: Delta) -> Delta:
        """Splits off the reasoning and the tool calls, on any thread. It must get every delta, in order."""
        return delta if self._checks_calls else self._split(delta)

    def _split(self, delta: Delta) -> Delta:
        if self._plan is not None:
            if delta.choice not in self._readers:
                self._readers[delta.choice] = self._make_reader(self._plan)
            if (reader := self._readers[delta.choice]) is not None:
                reader.read(delta, self.usage)
        return delta

    async def collect(self) -> list[Delta]:
        """Runs to the end."""
        async with aclosing(self.events()) as events:
            return [delta async for delta in events]

    def choices(self, deltas: list[Delta]) -> list[Delta]:
        """Each choice whole and parsed, from all the deltas."""
        return join_deltas(map(self.parse, deltas))

    def _make_reader(self, plan: ReplyPlan) -> _ChoiceReader | None:
        """None if the text needs no parsing."""
        if (parser := plan.new_parser()) is None:
            return None
        counter = _ReasoningCounter(self._engine.text_tokenizer, self.params.skip_special_tokens)
        return _ChoiceReader(parser, None if plan.reasoning is None else counter)


def join_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, holding all of it, in the order of the choices. A tool call is one piece."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.choice, []).append(delta)
    return [
        Delta(
            choice,
            "".join(part.text for part in parts),
            [token_id for part in parts for token_id in part.token_ids],
            [position for part in parts for position in part.logprobs or ()] or None,
            parts[-1].finish_reason,
            parts[-1].stop_reason,
            "".join(part.reasoning for part in parts),
            _join_calls(piece for part in parts for piece in part.tool_calls),
        )
        for choice, parts in sorted(by_choice.items())
    ]


def _join_calls(pieces: Iterable[ToolCallPiece]) -> list[ToolCallPiece]:
    by_call: dict[int, list[ToolCallPiece]] = {}
    for piece in pieces:
        by_call.setdefault(piece.index, []).append(piece)
    return [
        ToolCallPiece(index, parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
        for index, parts in by_call.items()
    ]
