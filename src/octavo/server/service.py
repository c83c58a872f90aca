"""Turns a conversation or prompts into a validated generation. It knows no wire format."""

from __future__ import annotations

import asyncio
import reprlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo.async_llm import AsyncLLM
from octavo.errors import InvalidRequestError
from octavo.inputs import ChatMessage, PromptType
from octavo.sampling_params import RequestOutputKind, SamplingParams
from octavo.server.errors import UnknownModelError
from octavo.server.generation import Generation

_COMPLETION_MAX_TOKENS = 16


@dataclass(kw_only=True)
class Call:
    model: str | None
    # Only what the client set, under the names of `SamplingParams`.
    sampling: dict[str, Any]
    stream: bool
    add_special_tokens: bool
    # The protocol's name for a field, where it differs from the engine's. Errors use it.
    field_names: Mapping[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class CompletionCall(Call):
    prompts: Sequence[str | list[int]]


@dataclass(kw_only=True)
class ChatCall(Call):
    messages: Sequence[ChatMessage]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] | None = None


class ModelService:
    """The served model. Everything that can refuse a call happens before its generation is returned."""

    def __init__(self, engine: AsyncLLM, names: Sequence[str]) -> None:
        self.engine = engine
        # Replies carry the first.
        self.names = list(names)
        self.created = int(time.time())

    async def prepare(self, call: ChatCall | CompletionCall) -> Generation:
        if call.model and call.model not in self.names:
            raise UnknownModelError(
                f"The model {reprlib.repr(call.model)} does not exist. This server has: {', '.join(self.names)}.",
                "model",
            )
        await self.engine.check_health()
        try:
            # Templates and tokenising can take long, and must not hold up the streams.
            return await asyncio.to_thread(self._validate, call)
        except InvalidRequestError as error:
            if error.field is not None and error.field in call.field_names:
                error.field = call.field_names[error.field]
            raise

    def _validate(self, call: ChatCall | CompletionCall) -> Generation:
        is_chat = isinstance(call, ChatCall)
        settings: dict[str, Any] = {
            "max_tokens": None if is_chat else _COMPLETION_MAX_TOKENS,
            **self.engine.config.default_sampling,
            **call.sampling,
            # One output at the end spares the event loop a wake-up on each step.
            "output_kind": RequestOutputKind.DELTA if call.stream else RequestOutputKind.FINAL_ONLY,
        }
        params = SamplingParams(**settings)
        prompts = [self._render(call)] if isinstance(call, ChatCall) else call.prompts
        call_id = uuid.uuid4().hex
        requests = []
        for index, prompt in enumerate(prompts):
            request = self.engine.prepare(self._engine_prompt(prompt, call), params, f"{call_id}-{index}")
            self._check_room(len(request.prompt_token_ids), call)
            requests.append(request)
        return Generation(self.engine, requests, params.n)

    def _render(self, call: ChatCall) -> str:
        return self.engine.chat_template.render(
            call.messages,
            add_generation_prompt=call.add_generation_prompt,
            continue_final_message=call.continue_final_message,
            variables=call.template_variables,
        )

    def _engine_prompt(self, prompt: str | list[int], call: Call) -> PromptType:
        if isinstance(prompt, str) and not call.add_special_tokens:
            return self.engine.tokenizer.encode(prompt, add_special_tokens=False)
        return prompt

    def _check_room(self, prompt_length: int, call: Call) -> None:
        """A default length is cut to fit the context. A length that the client asked for never is."""
        wanted = call.sampling.get("max_tokens")
        limit = self.engine.config.max_model_len
        if wanted is not None and prompt_length + wanted > limit:
            name = call.field_names.get("max_tokens", "max_tokens")
            # Clients that shorten their history look for OpenAI's words "maximum context length".
            raise InvalidRequestError(
                f"This model's maximum context length is {limit} tokens, but the request needs "
                f"{prompt_length + wanted}: {prompt_length} in the prompt and {wanted} for `{name}`. "
                f"Shorten the prompt, or set `{name}` to at most {limit - prompt_length}.",
                "max_tokens",
            )
