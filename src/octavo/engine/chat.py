"""The one way from a conversation to a prompt, for `LLM.chat` and every protocol of the server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from octavo.common.logs import logger
from octavo.errors import InvalidRequestError
from octavo.inputs import ChatMessage
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.templates.control_tokens import ControlTokens
from octavo.text.templates.fill_in_middle import FimFormat
from octavo.text.templates.messages import read_messages, text_of
from octavo.text.templates.variables import reads_thinking_switch
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.literals import MARK, ChatPrompt

_SEARCHED_CHARACTERS = 200


@dataclass(frozen=True)
class ChatOptions:
    """The first six have the names of `LLM.chat`'s arguments."""

    chat_template: str | None = None
    chat_template_content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    # The server's variables, which all of the above override.
    default_template_kwargs: Mapping[str, Any] | None = None
    # Whether the tokenizer is going to add its own BOS.
    add_special_tokens: bool = False


@dataclass(frozen=True)
class RenderedChat(ChatPrompt):
    messages: Sequence[ChatMessage] = ()

    def find_user_span(self) -> tuple[int, int] | None:
        """Where the user's first message seems to start, and the last one to end. A template may have changed them."""
        messages = read_messages(self.messages)
        users = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not users:
            return None
        texts, count = ["", *(text_of(message).strip() for message in messages)], _SEARCHED_CHARACTERS
        before, first, last = texts[users[0]][-count:], texts[users[0] + 1][:count], texts[users[-1] + 1][-count:]
        start, end = self.text.find(first, max(0, self.text.find(before) + len(before))), self.text.rfind(last)
        return (start, end + len(last)) if 0 <= start <= end else None


@dataclass(frozen=True)
class ChatRenderer:
    """Safe to use from any thread."""

    template: ChatTemplate
    tokenizer: Tokenizer
    allows_special_tokens: bool

    def render(self, messages: Sequence[ChatMessage], options: ChatOptions) -> ChatPrompt:
        """`messages` come from `take_images`. Raises `InvalidRequestError`."""
        try:
            text = self.template.render(
                messages,
                template=options.chat_template,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tools=options.tools,
                content_format=options.chat_template_content_format,
                variables=self._variables(options),
                mark=None if self.allows_special_tokens else self._control_tokens.mark,
            )
        except InvalidRequestError as error:
            error.args = (str(error).replace(MARK, ""),)
            raise
        bos = "" if options.add_special_tokens else self.tokenizer.chat_bos
        prompt = ChatPrompt.from_marked(text if text.lstrip().startswith(bos) else bos + text)
        return RenderedChat(prompt.text, prompt.literal_offsets, messages)

    def render_fim(self, form: FimFormat, prefix: str, suffix: str) -> ChatPrompt:
        if not self.allows_special_tokens:
            _, prefix, suffix = self._control_tokens.mark([], prefix, suffix)
        return ChatPrompt.from_marked(form.write(prefix, suffix))

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.template.sources.values())

    def _variables(self, options: ChatOptions) -> dict[str, Any]:
        source = self.template.source(options.chat_template, has_tools=bool(options.tools))
        variables = dict(options.default_template_kwargs or {})
        if options.documents:
            if "documents" not in source:
                raise InvalidRequestError(
                    "The chat template does not read `documents`, so the model would not see them. "
                    "Put their text in a message.",
                    "documents",
                )
            variables["documents"] = options.documents
        if options.reasoning_effort is not None:
            if "reasoning_effort" not in source and not reads_thinking_switch(source):
                _warn_once_of_effort()
            variables["reasoning_effort"] = options.reasoning_effort
            variables["enable_thinking"] = options.reasoning_effort != "none"
        return {**variables, **(options.chat_template_kwargs or {})}


@cache
def _warn_once_of_effort() -> None:
    logger.warning("A request sets `reasoning_effort`, which the chat template does not read.")
