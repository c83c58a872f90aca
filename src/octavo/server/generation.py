"""A running generation as a stream of events. Every protocol builds its replies, streamed or not, on them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from octavo.async_llm import AsyncLLM
from octavo.outputs import FinishReason, SampleLogprobs
from octavo.runtime.request import Request


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A choice's last delta has the finish reason."""

    choice: int
    text: str
    token_ids: list[int]
    logprobs: SampleLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


class Generation:
    """Validated prompts, which start when `events` is iterated. Choices are numbered across prompts."""

    def __init__(self, engine: AsyncLLM, requests: list[Request], choices_per_prompt: int) -> None:
        self._engine = engine
        self._requests = requests
        self._choices_per_prompt = choices_per_prompt
        # Up to date with the last event.
        self.usage = Usage(sum(len(request.prompt_token_ids) for request in requests))

    def prompt_token_ids(self, choice: int) -> list[int]:
        return self._requests[choice // self._choices_per_prompt].prompt_token_ids

    async def events(self) -> AsyncGenerator[Delta, None]:
        """Closing or cancelling this aborts whatever still runs."""
        places = {request.request_id: place for place, request in enumerate(self._requests)}
        cached = [0] * len(places)
        usage = self.usage
        async with aclosing(self._engine.run(self._requests)) as outputs:
            async for output in outputs:
                place = places[output.request_id]
                usage.cached_tokens += output.num_cached_tokens - cached[place]
                cached[place] = output.num_cached_tokens
                for completion in output.outputs:
                    usage.completion_tokens += len(completion.token_ids)
                    yield Delta(
                        place * self._choices_per_prompt + completion.index,
                        completion.text,
                        completion.token_ids,
                        completion.logprobs,
                        completion.finish_reason,
                        completion.stop_reason,
                    )


def join_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, holding all of it, in the order of the choices."""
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
        )
        for choice, parts in sorted(by_choice.items())
    ]
