"""One model of the server. It turns a call, which any protocol's request becomes, into a validated generation."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Protocol

from octavo.common.logs import logger
from octavo.config.arguments import EngineArgs
from octavo.engine.async_llm import AsyncLLM
from octavo.engine.chat import ChatOptions
from octavo.engine.input_processor import Request, RequestOptions
from octavo.engine.lora_store import NamedAdapter
from octavo.engine.tasks import require_task
from octavo.errors import ContextLengthError, InvalidRequestError
from octavo.inputs import ChatMessage
from octavo.multimodal.prompts import TextOnly
from octavo.multimodal.sources import ImageSource, leave_out_images, take_images
from octavo.sampling_params import RequestOutputKind, SamplingParams
from octavo.server.admission.controller import TOKEN_BYTES, Reservation
from octavo.server.admission.limits import FEW_PROMPTS, check_lists, count_sequences
from octavo.server.errors import client_field_names
from octavo.server.serving.generation import Generation
from octavo.server.serving.options import ServerOptions
from octavo.text.reply_plan import AllowedTools, NamedTool, ParserChoice, ReplyPlan, demands_call
from octavo.text.templates.fill_in_middle import find_fim_format
from octavo.text.tokenizer import require_unicode
from octavo.text.tokenizer.literals import ChatPrompt

# With less room than this, a refusal serves an agent better than a stump of an answer: it then shortens its history.
_LEAST_ROOM = 1024


@dataclass(kw_only=True)
class Call:
    # Only what the client set, under the names of `SamplingParams`.
    sampling: dict[str, Any]
    stream: bool
    add_special_tokens: bool
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    truncation_side: Literal["left", "right"] = "left"
    mm_processor_kwargs: Mapping[str, Any] | None = None
    # The client's own limit on the prompt and the output together.
    context_length: int | None = None
    # The protocol's name for a field, where it differs from the engine's. Errors use it.
    field_names: Mapping[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class CompletionCall(Call):
    prompts: Sequence[str | list[int]]
    # The text that follows the completion. With one, each prompt is text.
    suffix: str = ""
    # Where neither the request nor the model gives one.
    default_max_tokens: int | None = 16


@dataclass(kw_only=True)
class ChatCall(Call):
    messages: Sequence[ChatMessage]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    template_variables: Mapping[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    # In the shape of OpenAI's chat tools.
    tools: list[dict[str, Any]] | None = None
    # What the template gets in the place of `tools`, if the messages themselves add and remove tools.
    listed_tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True


class CallBody(Protocol):
    """A request's body in any protocol."""

    model: str | None

    def to_call(self) -> ChatCall | CompletionCall: ...


class ServedModel:
    """An engine with its names and adapters. A call is refused, if at all, before its generation is returned."""

    def __init__(self, engine: AsyncLLM, options: ServerOptions) -> None:
        self.engine = engine
        self.options = options
        # Replies carry the first.
        self.names = options.model_names(engine.config.arguments)
        # By the name that a request gives as its model. Only the event loop touches this.
        self.adapters = options.adapters(engine.config.arguments)
        self.created = int(time.time())
        self.parsers = ParserChoice.detect(
            engine.chat_template,
            engine.text_tokenizer,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
        )

    @classmethod
    def start(cls, arguments: EngineArgs, options: ServerOptions, kind: type[AsyncLLM]) -> ServedModel:
        """Blocks until the model is loaded."""
        adapters = options.adapters(arguments).values()
        return cls(
            kind.from_engine_args(arguments, chat_template=options.chat_template, lora_modules=adapters), options
        )

    @property
    def reads_images(self) -> bool:
        return not isinstance(self.engine.images, TextOnly)

    @cached_property
    def token_id_count(self) -> int:
        """The model and its tokenizer may each have ids that the other lacks."""
        return max(self.engine.config.vocabulary_size, int(self.engine.text_tokenizer.backend.get_vocab_size()))

    async def prepare(self, body: CallBody, reservation: Reservation, owner: bytes = b"") -> Generation:
        # Before any await, during which the adapter could be unloaded and the base model answer in its name.
        lora_request = self.adapters.get(body.model or "")
        call, images = await reservation.read(lambda: self._take_images(body.to_call()))
        require_task(self.engine.config, "generate")
        prompt_count = 1 if isinstance(call, ChatCall) else len(call.prompts)
        with client_field_names(call.field_names):
            count = count_sequences(reservation.limits, prompt_count, "prompt", call.sampling)
            check_lists(reservation.limits, call.sampling, self.engine.config.vocabulary_size)
        await self.engine.check_health()
        reservation.hold_sequences(count)
        adapter = None
        if lora_request is not None:
            with client_field_names({"lora_request": "model"}):
                adapter = await reservation.pools.run("adapters", partial(self.engine.adapters.load, lora_request))
        with client_field_names(call.field_names):
            # Templates, tokenising, images and grammars can take long, and must not hold up the streams.
            validate = partial(self._validate, call, images, adapter, reservation, owner)
            return await reservation.prepare(
                validate, images, is_slow=prompt_count > FEW_PROMPTS or _has_grammar_or_template(call)
            )

    async def tokenize(self, body: CallBody, reservation: Reservation) -> list[int]:
        """The ids of the call's first prompt, whether or not they fit the context."""

        def encode() -> list[int]:
            prompt, shown = self._render(call, images) if isinstance(call, ChatCall) else (call.prompts[0], [])
            if not isinstance(prompt, list):
                field = "messages" if isinstance(call, ChatCall) else "prompt"
                prompt = self.engine.long_texts.encode(prompt, call.add_special_tokens, field)
                reservation.hold_bytes(len(prompt) * TOKEN_BYTES)
            if not isinstance(call, ChatCall):
                return prompt
            return self.engine.images.spell(prompt, shown, call.mm_processor_kwargs or {}, "messages")

        call, images = await reservation.read(lambda: self._take_images(body.to_call()))
        with client_field_names(call.field_names):
            return await reservation.prepare(encode, images, is_slow=_has_grammar_or_template(call))

    def _take_images(self, call: ChatCall | CompletionCall) -> tuple[ChatCall | CompletionCall, list[ImageSource]]:
        if not isinstance(call, ChatCall):
            return call, []
        with client_field_names(call.field_names):
            messages, images = take_images(call.messages, self.engine.images.placeholder)
        return replace(call, messages=messages), images

    def _validate(
        self,
        call: ChatCall | CompletionCall,
        images: list[ImageSource],
        adapter: NamedAdapter | None,
        reservation: Reservation,
        owner: bytes,
    ) -> Generation:
        settings: dict[str, Any] = {
            "max_tokens": None if isinstance(call, ChatCall) else call.default_max_tokens,
            **self.engine.config.default_sampling,
            **call.sampling,
            # One output at the end spares the event loop a wake-up on each step.
            "output_kind": RequestOutputKind.DELTA if call.stream else RequestOutputKind.FINAL_ONLY,
        }
        plan = None
        field_names = {"structured_outputs": call.field_names.get("structured_outputs", "structured_outputs")}
        if isinstance(call, ChatCall):
            rendered, images = self._render(call, images)
            prompts: Iterable[ChatPrompt | str | list[int]] = [rendered]
            plan = self._plan_reply(call, rendered.text)
            if plan.structured_outputs is not None:
                settings["structured_outputs"] = plan.structured_outputs
                if demands_call(call.tool_choice):
                    field_names["structured_outputs"] = "tools"
            if plan.keeps_special_tokens:
                settings["skip_special_tokens"] = False
            end_token_ids = plan.end_token_ids
        else:
            prompts, end_token_ids = self._render_fim(call) if call.suffix else (call.prompts, ())
        unlisted = [token_id for token_id in end_token_ids if token_id not in self.engine.config.end_token_ids]
        if unlisted and not settings.get("ignore_eos"):
            settings["stop_token_ids"] = [*(settings.get("stop_token_ids") or ()), *unlisted]
        options = RequestOptions(
            priority=call.priority,
            add_special_tokens=call.add_special_tokens,
            truncation_side=call.truncation_side,
            reasoning=None if plan is None else plan.reasoning,
            mm_processor_kwargs=call.mm_processor_kwargs,
            prompt_field="messages" if isinstance(call, ChatCall) else "prompt",
            adapter=adapter,
        )
        # The engine's ids are always our own, so that two clients may choose the same one.
        unique_id = uuid.uuid4().hex
        requests: list[Request] = []
        with client_field_names(field_names):
            params = SamplingParams.from_optional(**settings)
            for index, prompt in enumerate(prompts):
                form: Any = {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt}
                form["multi_modal_data"] = {"image": images}
                if call.cache_salt is not None:
                    form["cache_salt"] = call.cache_salt
                try:
                    request = self.engine.prepare(form, params, f"{unique_id}-{index}", options)
                except ContextLengthError as error:
                    # A client that shortens its prompt to the engine's own limit would be refused again.
                    error.lengths = error.lengths and (error.lengths[0], self._longest_prompt(call))
                    raise
                self._check_context_length(len(request.prompt_token_ids), call)
                request = _within_context_length(request, call)
                reservation.hold_request(request)
                if not requests:
                    # One copy of the settings serves every prompt, or the cost would be the product of their sizes.
                    options = replace(options, sibling=request)
                    reservation.hold_grammar(request)
                requests.append(
                    replace(request, owner=owner, on_tokens=partial(reservation.hold_output, request.params))
                )
        call_id = call.request_id or unique_id
        if self.options.enable_log_requests:
            _log_call(call_id, call, requests)
        return Generation(self.engine, call_id, requests, plan, reservation.pools)

    def _render(self, call: ChatCall, images: list[ImageSource]) -> tuple[ChatPrompt, list[ImageSource]]:
        """The prompt, and the images that it shows."""
        if call.template is not None and not self.options.trust_request_chat_template:
            raise InvalidRequestError(
                "This server takes no `chat_template` from a request. Leave it out, or start the server with "
                "--trust-request-chat-template.",
                "chat_template",
            )
        options = ChatOptions(
            chat_template=call.template,
            chat_template_content_format=self.options.chat_template_content_format,
            add_generation_prompt=call.add_generation_prompt,
            continue_final_message=call.continue_final_message,
            tools=call.listed_tools or call.tools,
            chat_template_kwargs=call.template_variables,
            documents=call.documents,
            reasoning_effort=call.reasoning_effort,
            default_template_kwargs=self.options.default_chat_template_kwargs,
            add_special_tokens=call.add_special_tokens,
        )
        images = [replace(image, cache_salt=call.cache_salt) for image in images]
        images = self.engine.images.screen(images, call.mm_processor_kwargs or {}, self.engine.config.max_model_len)
        messages, images = leave_out_images(call.messages, images)
        return self.engine.chats.render(messages, options), images

    def _render_fim(self, call: CompletionCall) -> tuple[Iterable[ChatPrompt], Sequence[int]]:
        """The prompts, and the tokens that end their completions. Each repeats the suffix, so they come one by one."""
        tokenizer = self.engine.text_tokenizer
        if (form := find_fim_format(tokenizer)) is None:
            raise InvalidRequestError(
                "This model has no tokens for filling in the middle, so it cannot read a `suffix`. Leave that out, or "
                "use a code model such as Qwen2.5-Coder.",
                "suffix",
            )
        self.engine.long_texts.check_size(call.suffix, "suffix")
        require_unicode(call.suffix, "suffix")
        prompts = (self.engine.chats.render_fim(form, str(prompt), call.suffix) for prompt in call.prompts)
        return prompts, form.end_token_ids(tokenizer)

    def _plan_reply(self, call: ChatCall, prompt: str) -> ReplyPlan:
        choice, answer = call.tool_choice, call.sampling.get("structured_outputs")
        if call.tools and demands_call(choice) and answer is not None:
            name = call.field_names.get("structured_outputs", "structured_outputs")
            raise InvalidRequestError(
                f"`tool_choice` demands a tool call, and `{name}` demands another form. Leave one out.", "tool_choice"
            )
        if call.tools and choice != "none" and not demands_call(choice) and not self.options.enable_auto_tool_choice:
            raise InvalidRequestError(
                'This server was started with --no-enable-auto-tool-choice. Set `tool_choice` to "required", '
                '"none" or one tool.',
                "tool_choice",
            )
        return self.parsers.for_template(call.template).plan(
            prompt, call.tools or None, choice, call.parallel_tool_calls, answer
        )

    def _longest_prompt(self, call: Call) -> int:
        return max(0, self.engine.config.max_model_len - _least_room(call))

    def _check_context_length(self, prompt_length: int, call: Call) -> None:
        limit, needed = self.engine.config.max_model_len, _least_room(call)
        if call.sampling.get("max_tokens") is not None and prompt_length + needed > limit:
            # Clients that shorten their history look for OpenAI's words "maximum context length".
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, but the request needs "
                f"{prompt_length + needed}: {prompt_length} in the prompt and {needed} for the output. "
                f"Shorten the prompt, or set `max_tokens` to at most {limit - prompt_length}.",
                "max_tokens",
                (prompt_length, self._longest_prompt(call)),
            )


def _within_context_length(request: Request, call: Call) -> Request:
    if call.context_length is None:
        return request
    if (length := len(request.prompt_token_ids)) >= call.context_length:
        raise ContextLengthError(
            f"The prompt has {length} tokens, and `context_length` is {call.context_length}. Octavo drops no part of "
            "a prompt by itself, so shorten it or raise that limit.",
            "context_length",
        )
    return replace(request, max_length=min(request.max_length, call.context_length))


def _least_room(call: Call) -> int:
    """The tokens that a prompt must leave. `max_tokens` is an upper bound, which the engine cuts to fit the context."""
    wanted: int | None = call.sampling.get("max_tokens")
    if wanted is None:
        return 1
    # This truncation makes room for all of `max_tokens`. If that cannot fit, it leaves one token of the prompt.
    if call.sampling.get("truncate_prompt_tokens") == -1:
        return wanted
    return min(wanted, max(_LEAST_ROOM, call.sampling.get("min_tokens") or 0))


def _has_grammar_or_template(call: Call) -> bool:
    if isinstance(call, ChatCall) and (call.template is not None or demands_call(call.tool_choice)):
        return True
    return call.sampling.get("structured_outputs") is not None


def _log_call(call_id: str, call: Call, requests: list[Request]) -> None:
    """`repr` escapes line breaks and control characters, so that a client cannot forge a line."""
    parameters = {name: value for name, value in call.sampling.items() if value is not None}
    count = sum(len(request.prompt_token_ids) for request in requests)
    logger.info("request %.200r: %d prompt tokens, parameters %.2000r", call_id, count, parameters)
    for request in requests:
        logger.debug("request %.200r: prompt %r", call_id, request.prompt or request.prompt_token_ids)
