"""The engine for scripts and notebooks."""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any

from tqdm import tqdm

from octavo.beam_search import BeamSearchOutput
from octavo.common.logs import logger
from octavo.compat.calls import name_positional, pair_with_token_ids
from octavo.compat.sampling_params import read_guided_options
from octavo.config.arguments import EngineArgs
from octavo.engine.call_options import read_call_options, refuse_unsupported
from octavo.engine.chat import ChatOptions
from octavo.engine.description import EngineDescription, Metric, read_metrics
from octavo.engine.engine_thread import EngineThread
from octavo.engine.input_processor import Request
from octavo.engine.output_queue import raise_if_failed
from octavo.engine.startup import start_engine
from octavo.entrypoints.beam_search import BeamSearch
from octavo.entrypoints.llm_arguments import as_batch, one_for_each, progress_bar
from octavo.entrypoints.llm_pooling import PoolingCalls
from octavo.errors import InvalidRequestError
from octavo.inputs import ChatMessage, PromptType
from octavo.lora.request import LoRARequest
from octavo.outputs import RequestOutput
from octavo.sampling_params import BeamSearchParams, GuidedDecodingParams, RequestOutputKind, SamplingParams


class LLM(PoolingCalls):
    """A loaded model. Any number of threads may use it at once, and their requests share steps.

    Args:
        model: A Hugging Face name or a folder.
        *positional: The tokenizer and more, in the order that vLLM 0.5 to 0.7 took them.
        chat_template: A Jinja template, or a file that holds one, to use in place of the model's.
        **engine_arguments: Whatever `EngineArgs` takes.
    """

    def __init__(
        self, model: str | os.PathLike[str], *positional: Any, chat_template: str | None = None, **engine_arguments: Any
    ) -> None:
        arguments = EngineArgs(os.fspath(model), **name_positional(positional, engine_arguments))
        self._input_processor, engine = start_engine(arguments, chat_template)
        self.llm_engine = EngineDescription(self._input_processor)
        self.model_config = self.llm_engine.model_config
        self._request_numbers = itertools.count()
        self._thread = EngineThread(engine)
        self._thread.close_with(self)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLM:
        return cls(**dataclasses.asdict(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        *,
        prompt_adapter_request: None = None,
        guided_options_request: Mapping[str, Any] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, and return their results in order.

        All prompts are validated before any runs. One that fails while it runs gets the finish reason
        "error", with the cause in `stop_reason`, and the others go on.

        Args:
            prompts: Strings, lists of token ids, `TextPrompt`s or `TokensPrompt`s.
            sampling_params: One for all prompts, or one for each. None takes the model's defaults.
            prompt_token_ids: The old way to give token ids. `prompts` is then only reported back.
            use_tqdm: Whether to show a progress bar, or a function that makes one as `tqdm` does.
            lora_request: An adapter for all prompts, or one for each, where None is the base model.
            guided_options_request: The old way to give a constraint, such as `{"guided_regex": ...}`.
            priority: One for each prompt. Under the priority policy, lower values run first.
            tokenization_kwargs: `add_special_tokens`, `truncate_prompt_tokens`, `truncation_side`, or
                `truncation` and `max_length`.
            mm_processor_kwargs: Settings of the image processor, such as `max_pixels`.
        """
        refuse_unsupported(prompt_adapter_request=prompt_adapter_request)
        batch = as_batch(prompts, Integral)
        if prompt_token_ids is not None:
            batch = pair_with_token_ids(None if prompts is None else batch, as_batch(prompt_token_ids, Integral))
        constraint = GuidedDecodingParams.from_optional(**read_guided_options(guided_options_request))
        requests = self._prepare_all(
            batch,
            sampling_params,
            None,
            lora_request,
            priority,
            tokenization_kwargs,
            mm_processor_kwargs,
            constraint,
        )
        return self._run_all(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, rendered with the chat template."""
        if isinstance(tokenization_kwargs, Mapping) and tokenization_kwargs.get("add_special_tokens"):
            raise InvalidRequestError(
                "A chat template writes the special tokens itself. Leave add_special_tokens out.", "tokenization_kwargs"
            )
        options = ChatOptions(
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        requests = self._prepare_all(
            as_batch(messages, Mapping),
            sampling_params,
            options,
            lora_request,
            priority,
            tokenization_kwargs,
            mm_processor_kwargs,
        )
        return self._run_all(requests, use_tqdm)

    def stream(
        self,
        prompt: PromptType | Sequence[ChatMessage],
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **chat_options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Complete one prompt or conversation, and yield what is new as it comes.

        The request is validated at once and starts with the iteration. Closing the iterator aborts it.
        If it fails while it runs, the iterator raises `GenerationError`.

        Args:
            **chat_options: For a conversation, `chat`'s arguments from `chat_template` to
                `chat_template_kwargs`, and `mm_processor_kwargs`.
        """
        processor_kwargs = chat_options.pop("mm_processor_kwargs", None)
        is_conversation = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
        if chat_options and not is_conversation:
            name = next(iter(chat_options))
            raise InvalidRequestError(f"{name} is not an argument for a prompt that is no conversation.", name)
        chat = ChatOptions(**chat_options) if is_conversation else None
        adapter = self._input_processor.adapters.load(lora_request)
        request = self._prepare(prompt, sampling_params, chat, adapter, 0, None, processor_kwargs)
        request.params.output_kind = RequestOutputKind.DELTA
        return self._stream(request)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. Raises `GenerationError` if a step fails.

        Args:
            concurrency_limit: How many prompts are searched at once. Default: all.
        """
        if not isinstance(params, BeamSearchParams):
            raise InvalidRequestError(f"params must be a BeamSearchParams, not {type(params).__name__}.", "params")
        if concurrency_limit is not None and (not isinstance(concurrency_limit, int) or concurrency_limit < 1):
            raise InvalidRequestError("concurrency_limit must be None or at least 1.", "concurrency_limit")
        params = dataclasses.replace(params)
        if params.temperature:
            logger.info("temperature has no effect on a beam search, which ranks by the model's own logprobs")
        prepared = self._prepare_all(as_batch(prompts, Integral), SamplingParams(), None, lora_request)
        searches = [BeamSearch(self._input_processor, prompt, params) for prompt in prepared]
        with tqdm(total=len(searches), desc="Searching", unit="prompt", disable=not use_tqdm) as bar:
            while running := [search for search in searches if not search.is_finished][:concurrency_limit]:
                outputs = self._run_all([request for search in running for request in search.requests()], False)
                for output in outputs:
                    raise_if_failed(output)
                remaining = iter(outputs)
                for search in running:
                    search.advance(remaining)
                bar.update(sum(search.is_finished for search in running))
        return [search.result() for search in searches]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as Transformers loads it."""
        return self._input_processor.tokenizer.to_transformers()

    def get_metrics(self) -> list[Metric]:
        """The present load, and the totals of preemptions and of the prefix cache."""
        return read_metrics(self.model_config.model, self._thread.stats())

    def get_default_sampling_params(self) -> SamplingParams:
        """The defaults from the model's generation_config.json."""
        return self._input_processor.default_params()

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prefixes. Running requests are not disturbed, so this always returns True."""
        self._thread.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Give back the model's memory and threads. Unfinished and later calls raise `EngineDeadError`."""
        self._thread.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, prompt: Any, params: SamplingParams | None, chat: ChatOptions | None, *call: Any) -> Request:
        """`call` holds the further arguments of `read_call_options`."""
        request_id = str(next(self._request_numbers))
        params, options = read_call_options(self._input_processor.default_params() if params is None else params, *call)
        if chat is None:
            return self._input_processor.from_prompt(prompt, params, request_id, options)
        return self._input_processor.from_conversation(prompt, chat, params, request_id, options)

    def _prepare_all(
        self,
        prompts: list[Any],
        params: Any,
        chat: ChatOptions | None,
        lora_request: Any,
        priority: Any = None,
        *call: Any,
    ) -> list[Request]:
        params = one_for_each(params, len(prompts), "sampling_params")
        priorities = one_for_each(0 if priority is None else priority, len(prompts), "priority")
        lora_requests = one_for_each(lora_request, len(prompts), "lora_request")
        # Each is read once, so that the whole call sees one version of its files.
        distinct = {id(each): each for each in lora_requests}
        adapters = {key: self._input_processor.adapters.load(each) for key, each in distinct.items()}
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                adapter = adapters[id(lora_requests[index])]
                request = self._prepare(prompt, params[index], chat, adapter, priorities[index], *call)
            except InvalidRequestError as error:
                if len(prompts) == 1:
                    raise
                raise InvalidRequestError(f"At index {index}: {error}", error.field) from None
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
            requests.append(request)
        return requests

    def _run_all(self, requests: list[Request], use_tqdm: bool | Callable[..., Any]) -> list[RequestOutput]:
        bar = progress_bar(use_tqdm, len(requests), "Generating")
        results: dict[str, RequestOutput] = {}
        token_count, start = 0, time.perf_counter()
        with closing(bar), closing(self._thread.stream(requests)) as outputs:
            for output in outputs:
                results[output.request_id] = output
                token_count += sum(len(completion.token_ids) for completion in output.outputs)
                bar.set_postfix_str(f"{token_count / (time.perf_counter() - start):.1f} tokens/s", refresh=False)
                bar.update()
        return [results[request.request_id] for request in requests]

    def _stream(self, request: Request) -> Generator[RequestOutput, None, None]:
        with closing(self._thread.stream([request])) as outputs:
            for output in outputs:
                raise_if_failed(output)
                yield output
