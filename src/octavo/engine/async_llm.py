"""The engine for programs that run on an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from octavo.compat.calls import prompt_or_inputs
from octavo.config.arguments import EngineArgs
from octavo.config.machine import release_free_memory
from octavo.engine.call_options import refuse_unsupported
from octavo.engine.engine_thread import EngineThread
from octavo.engine.input_processor import InputProcessor, Request, RequestOptions, prompt_images
from octavo.engine.observer import EngineObserver
from octavo.engine.output_queue import raise_if_failed
from octavo.engine.pooling import PoolingJobs
from octavo.engine.startup import start_engine
from octavo.engine.sync_engine import SyncEngine
from octavo.engine.thread_pools import ThreadPools, pool_for_images
from octavo.errors import InvalidRequestError
from octavo.inputs import PromptType
from octavo.lora.request import LoRARequest
from octavo.outputs import RequestOutput
from octavo.sampling_params import SamplingParams
from octavo.scheduler.scheduler import SchedulerStats


class AsyncLLM:
    """Make one with `from_engine_args`. It is tied to no event loop, and may serve several."""

    def __init__(self, input_processor: InputProcessor, engine: SyncEngine) -> None:
        self.config = input_processor.config
        self.text_tokenizer = input_processor.tokenizer
        self.chat_template = input_processor.chat_template
        self.chats = input_processor.chats
        self.long_texts = input_processor.long_texts
        self.images = input_processor.images
        self.adapters = input_processor.adapters
        self.pooling = PoolingJobs(input_processor)
        # For `generate`. A server has one set of pools for all its models, and does not use these.
        self._pools = ThreadPools()
        self._input_processor = input_processor
        self._observers = engine.observers
        # Requests that the engine does not know yet, and whether each has been aborted meanwhile.
        self._preparing: dict[str, bool] = {}
        self._thread = EngineThread(engine)
        self._thread.close_with(self)
        self.failure = self._thread.failure
        self.fail_requests = self._thread.fail_requests
        self.release_when_idle = self._thread.release_when_idle
        self.share_cores = self._thread.share_cores

    @classmethod
    def from_engine_args(
        cls,
        engine_args: EngineArgs,
        chat_template: str | None = None,
        *,
        lora_modules: Iterable[LoRARequest] = (),
        start_engine_loop: bool = True,
        usage_context: object = None,
    ) -> AsyncLLM:
        """Load a model. This blocks until it is ready. The last two arguments are vLLM's, and change nothing.

        `lora_modules` are read ahead of the model's weights, so that a bad adapter is refused early.
        """
        input_processor, engine = start_engine(engine_args, chat_template, lora_modules)
        # Later it would hold up the running streams. A model that cannot be constrained says so when it is asked.
        with suppress(InvalidRequestError):
            input_processor.grammars.index_vocabulary()
        release_free_memory()
        return cls(input_processor, engine)

    @property
    def tokenizer(self) -> Any:
        """As Transformers loads it."""
        return self.text_tokenizer.to_transformers()

    @property
    def is_stopped(self) -> bool:
        """Whether it has been shut down, or has failed."""
        return self._thread.is_stopped

    def prepare(
        self, prompt: PromptType, params: SamplingParams | None, request_id: str, options: RequestOptions | None = None
    ) -> Request:
        """Tokenise, validate and compile, on any thread. Raises `InvalidRequestError`."""
        return self._input_processor.from_prompt(prompt, params, request_id, options or RequestOptions())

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
        self,
        prompt: PromptType | None = None,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        trace_headers: None = None,
        inputs: PromptType | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Run one prompt, and yield outputs of the kind that `sampling_params.output_kind` names.

        `inputs` is the old name of `prompt`.
        """
        refuse_unsupported(trace_headers=trace_headers)
        given = prompt_or_inputs(prompt, inputs)
        if request_id is None:
            raise InvalidRequestError("generate needs a request_id.", "request_id")
        self._preparing[request_id] = False
        try:
            adapter = None
            if lora_request is not None:
                adapter = await self._pools.run("adapters", partial(self.adapters.load, lora_request))
            options = RequestOptions(priority, adapter=adapter)
            prepare = partial(self.prepare, given, sampling_params, request_id, options)
            request = await self._pools.run(pool_for_images(prompt_images(given)), prepare)
        finally:
            was_aborted = self._preparing.pop(request_id, False)
        if was_aborted:
            # Runs once the request is queued, so that it ends like any other aborted one.
            asyncio.get_running_loop().call_soon(self._thread.abort, [request_id])
        async with aclosing(self.run([request])) as outputs:
            async for output in outputs:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests with the finish reason "abort". Those that are not running are ignored."""
        request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
        self._preparing.update(dict.fromkeys(self._preparing.keys() & request_ids, True))
        self._thread.abort(request_ids)

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine has stopped, or has made no progress for `max_stall_seconds`."""
        self._thread.check_health()
        self._thread.check_progress()

    async def get_tokenizer(self) -> Any:
        """The model's tokenizer as Transformers loads it."""
        return await asyncio.to_thread(self.text_tokenizer.to_transformers)

    async def reset_prefix_cache(self) -> bool:
        self._thread.reset_prefix_cache()
        return True

    def observe(self, observer: EngineObserver) -> None:
        self._observers.append(observer)

    def stats(self) -> SchedulerStats:
        """The present load, and totals since the start."""
        return self._thread.stats()

    def shutdown(self) -> None:
        """Give back the model's memory and threads. Unfinished requests raise `EngineDeadError`."""
        self._thread.close()
