"""The engine for programs that drive its steps themselves."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from octavo.compat.calls import prompt_or_inputs
from octavo.config.arguments import EngineArgs
from octavo.engine.call_options import read_call_options, refuse_unsupported
from octavo.engine.description import EngineDescription, Metric, read_metrics
from octavo.engine.input_processor import InputProcessor
from octavo.engine.startup import start_engine
from octavo.engine.sync_engine import SyncEngine
from octavo.errors import EngineDeadError
from octavo.inputs import PromptType
from octavo.lora.request import LoRARequest
from octavo.outputs import RequestOutput
from octavo.sampling_params import SamplingParams


class LLMEngine(EngineDescription):
    """Make one with `from_engine_args`. For use by one thread at a time."""

    def __init__(self, input_processor: InputProcessor, engine: SyncEngine) -> None:
        super().__init__(input_processor)
        self._engine = engine
        self._unfinished: set[str] = set()
        self._close = weakref.finalize(self, engine.close)

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, usage_context: object = None, stat_loggers: None = None
    ) -> LLMEngine:
        """Load a model. `usage_context` labels vLLM's usage reports, and Octavo sends none."""
        refuse_unsupported(stat_loggers=stat_loggers)
        return cls(*start_engine(engine_args))

    def add_request(
        self,
        request_id: str,
        prompt: PromptType | None = None,
        params: SamplingParams | None = None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: None = None,
        prompt_adapter_request: None = None,
        priority: int = 0,
        inputs: PromptType | None = None,
    ) -> str:
        """Validate and queue a request, and return its id. `inputs` is the old name of `prompt`."""
        self.check_health()
        refuse_unsupported(trace_headers=trace_headers, prompt_adapter_request=prompt_adapter_request)
        prompt = prompt_or_inputs(prompt, inputs)
        params = self._input_processor.default_params() if params is None else params
        params, options = read_call_options(
            params, self._input_processor.adapters.load(lora_request), priority, tokenization_kwargs
        )
        request = self._input_processor.from_prompt(prompt, params, request_id, options)
        if arrival_time is not None:
            request = dataclasses.replace(request, arrival_time=arrival_time)
        self._engine.add_request(request)
        self._unfinished.add(request_id)
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run one step, and return an output for each request that advanced."""
        self.check_health()
        outputs = self._engine.step() if self._engine.has_work else []
        self._unfinished.difference_update(output.request_id for output in outputs if output.finished)
        return outputs

    def abort_request(self, request_id: str | Iterable[str]) -> None:
        """End requests, with no further output. Those that are not running are passed over."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            self._engine.abort_request(each)
            self._unfinished.discard(each)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self.model_config.model, self._engine.stats())

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prefixes. Running requests are not disturbed, so this always returns True."""
        self._engine.reset_prefix_cache()
        return True

    def check_health(self) -> None:
        if not self._close.alive:
            raise EngineDeadError("The engine has been shut down. Start a new one to go on.")
        self._engine.check_health()

    def shutdown(self) -> None:
        """Give back the model's memory and threads."""
        self._close()
