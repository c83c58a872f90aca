"""The engine for scripts and notebooks."""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any

from tqdm import tqdm

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.inputs import ChatMessage, PromptType
from octavo.outputs import RequestOutput
from octavo.runtime.engine_thread import EngineThread
from octavo.runtime.mailbox import raise_if_failed
from octavo.runtime.request import ChatOptions, Request
from octavo.runtime.startup import start_engine
from octavo.sampling_params import RequestOutputKind, SamplingParams


class LLM:
    """A loaded model. Any number of threads may use it at once, and their requests share steps.

    Args:
        model: A Hugging Face name or a folder.
        chat_template: A Jinja template, or a file that holds one, to use in place of the model's.
        **engine_arguments: The fields of `EngineArgs`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **engine_arguments: Any
    ) -> None:
        known = [field.name for field in dataclasses.fields(EngineArgs)]
        unknown = [name for name in engine_arguments if name not in known]
        if unknown:
            raise ConfigurationError(
                f"LLM has no argument {', '.join(unknown)}. It takes: chat_template, {', '.join(known)}."
            )
        self._builder, engine = start_engine(EngineArgs(os.fspath(model), **engine_arguments), chat_template)
        self._request_numbers = itertools.count()
        self._thread = EngineThread(engine)
        self._thread.close_with(self)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        priority: None = None,
        tokenization_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or many, and return their results in order.

        All prompts are validated before any runs. One that fails while it runs gets the finish reason
        "error", with the cause in `stop_reason`, and the others go on.

        Args:
            prompts: Strings, lists of token ids, `TextPrompt`s or `TokensPrompt`s.
            sampling_params: One for all prompts, or one for each. None takes the model's defaults.
            use_tqdm: Whether to show a progress bar, or a function that makes one as `tqdm` does.
        """
        _refuse_unsupported(
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        requests = self._prepare_all(_as_batch(prompts, Integral), sampling_params, None)
        return self._run_all(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[ChatMessage] | Sequence[Sequence[ChatMessage]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        priority: None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them, rendered with the chat template."""
        _refuse_unsupported(
            lora_request=lora_request,
            priority=priority,
            tokenization_kwargs=tokenization_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        options = ChatOptions(
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        requests = self._prepare_all(_as_batch(messages, Mapping), sampling_params, options)
        return self._run_all(requests, use_tqdm)

    def stream(
        self,
        prompt: PromptType | Sequence[ChatMessage],
        sampling_params: SamplingParams | None = None,
        **chat_options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Complete one prompt or conversation, and yield what is new as it comes.

        The request is validated at once and starts with the iteration. Closing the iterator aborts it.
        If it fails while it runs, the iterator raises `GenerationError`.

        Args:
            **chat_options: For a conversation, `chat`'s arguments from `chat_template` to
                `chat_template_kwargs`.
        """
        is_conversation = isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])
        if chat_options and not is_conversation:
            name = next(iter(chat_options))
            raise InvalidRequestError(f"{name} is not an argument for a prompt that is no conversation.", name)
        request = self._prepare(prompt, sampling_params, ChatOptions(**chat_options) if is_conversation else None)
        request.params.output_kind = RequestOutputKind.DELTA
        return self._stream(request)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer as Transformers loads it."""
        return self._builder.tokenizer.to_transformers()

    def get_default_sampling_params(self) -> SamplingParams:
        """The defaults from the model's generation_config.json."""
        return self._builder.default_params()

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

    def _prepare(self, prompt: Any, params: SamplingParams | None, chat: ChatOptions | None) -> Request:
        request_id = str(next(self._request_numbers))
        if chat is None:
            return self._builder.from_prompt(prompt, params, request_id)
        return self._builder.from_conversation(prompt, chat, params, request_id)

    def _prepare_all(self, prompts: list[Any], params: Any, chat: ChatOptions | None) -> list[Request]:
        if not isinstance(params, list | tuple):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            raise InvalidRequestError(
                f"There are {len(prompts)} prompts but {len(params)} sampling_params. "
                "Give one for all, or one for each.",
                "sampling_params",
            )
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                request = self._prepare(prompt, params[index], chat)
            except InvalidRequestError as error:
                if len(prompts) == 1:
                    raise
                raise InvalidRequestError(f"At index {index}: {error}", error.field) from None
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
            requests.append(request)
        return requests

    def _run_all(self, requests: list[Request], use_tqdm: bool | Callable[..., Any]) -> list[RequestOutput]:
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        options: dict[str, Any] = {} if use_tqdm and requests else {"disable": True}
        bar = make_bar(total=len(requests), desc="Generating", unit="prompt", dynamic_ncols=True, **options)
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


def _as_batch(value: Any, part_type: type) -> list[Any]:
    """`value` as a list of inputs. A list whose items are of `part_type` is itself one input."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    items = list(value)
    return [items] if items and isinstance(items[0], part_type) else items


def _refuse_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InvalidRequestError(f"Octavo does not support {name}. Leave it out.", name)
