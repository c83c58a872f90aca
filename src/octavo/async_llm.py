"""The engine for programs that run on an event loop."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from octavo.config.arguments import EngineArgs
from octavo.engine.scheduler import SchedulerStats
from octavo.inputs import PromptType
from octavo.outputs import RequestOutput
from octavo.runtime.engine_thread import EngineThread
from octavo.runtime.mailbox import raise_if_failed
from octavo.runtime.request import Request, RequestBuilder
from octavo.runtime.startup import start_engine
from octavo.runtime.sync_engine import SyncEngine
from octavo.sampling_params import SamplingParams


class AsyncLLM:
    """Make one with `from_engine_args`. It is tied to no event loop, and may serve several."""

    def __init__(self, builder: RequestBuilder, engine: SyncEngine) -> None:
        self.config = builder.config
        self.tokenizer = builder.tokenizer
        self.chat_template = builder.chat_template
        self._builder = builder
        self._thread = EngineThread(engine)
        self._thread.close_with(self)

    @classmethod
    def from_engine_args(cls, arguments: EngineArgs, chat_template: str | None = None) -> AsyncLLM:
        """Load a model. This blocks until it is ready."""
        return cls(*start_engine(arguments, chat_template))

    def prepare(self, prompt: PromptType, params: SamplingParams | None, request_id: str) -> Request:
        """Tokenise and validate, on any thread. Raises `InvalidRequestError`."""
        return self._builder.from_prompt(prompt, params, request_id)

    async def run(self, requests: Sequence[Request]) -> AsyncGenerator[RequestOutput, None]:
        """Submit requests together and yield all their outputs. Closing or cancelling this aborts them.

        Raises:
            GenerationError: One of the requests failed. The others are aborted.
            EngineDeadError: The engine has stopped.
            InvalidRequestError: A request's id is in use.
        """
        async with aclosing(self._thread.stream_async(requests)) as outputs:
            async for output in outputs:
                raise_if_failed(output)
                yield output

    async def generate(
        self, prompt: PromptType, sampling_params: SamplingParams | None, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        """Run one prompt, and yield outputs of the kind that `sampling_params.output_kind` names."""
        async with aclosing(self.run([self.prepare(prompt, sampling_params, request_id)])) as outputs:
            async for output in outputs:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests with the finish reason "abort". Those that are not running are passed over."""
        self._thread.abort([request_id] if isinstance(request_id, str) else request_id)

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine has stopped."""
        self._thread.check_health()

    def stats(self) -> SchedulerStats:
        """The present load, and totals since the start."""
        return self._thread.stats()

    def shutdown(self) -> None:
        """Give back the model's memory and threads. Unfinished requests raise `EngineDeadError`."""
        self._thread.close()
