"""Renders a conversation as a prompt, with the model's Jinja template in a sandbox."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from time import thread_time
from typing import Any

from octavo.common.limited_subprocess import LimitedSubprocesses, TooCostlyError
from octavo.common.plain_data import plain_data
from octavo.config.arguments import EngineArgs
from octavo.config.text_files import read_text
from octavo.errors import CheckpointError, ConfigurationError, InvalidRequestError
from octavo.text.parsers.call_formats import CALL_FORMATS
from octavo.text.templates.conversation import Conversation
from octavo.text.templates.fitting import fit
from octavo.text.templates.folding import tools_as_text
from octavo.text.templates.insertions import render_with_insertions, with_disguised_parameters
from octavo.text.templates.messages import Message, read_messages, with_content_format
from octavo.text.templates.runner import TemplateFailure, run_template, start_rendering
from octavo.text.templates.tool_prompts import TemplateTraits, in_template_form, probe_template
from octavo.text.templates.variables import in_template_terms
from octavo.text.tokenizer import Tokenizer, require_unicode
from octavo.text.tokenizer.files import read_settings

_CONTENT_FORMATS = ("auto", "string", "openai")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
# For a request's own template. The longest templates of real models have about 20,000 characters.
_DEFAULT_SECONDS = EngineArgs.max_template_seconds
_MAX_TEMPLATE_CHARS = 2**20
# Marks a position in a message, to be found again in the prompt. The space shows whether the template trims.
_MARK = "OCTAVO_MESSAGE_MARK "
_PLAIN_TURNS = [{"role": role, "content": "text"} for role in ("user", "assistant", "user")]
# Before a file's first tag and after its last. They would become part of every prompt.
_OUTER_BLANK_LINES = re.compile(r"\A\s*\n(?=\{[{%#])|(?<=[}%#]\})[ \t]*\n\s*\Z")


class ChatTemplate:
    """Its prompts already hold their special tokens: encode them with `add_special_tokens=False`."""

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], seconds: float = _DEFAULT_SECONDS
    ) -> None:
        """`sources` holds templates by name. Those named `default` and `tool_use` are chosen automatically."""
        self.sources = dict(sources)
        self._special_tokens = dict(special_tokens)
        self._seconds = seconds
        self._foreign_templates = LimitedSubprocesses(start_rendering, seconds)
        self._detect_format = lru_cache(maxsize=16)(self._probe_format)
        self.traits = lru_cache(maxsize=16)(self._probe_traits)

    @classmethod
    def load(cls, tokenizer: Tokenizer, override: str | None = None, seconds: float = _DEFAULT_SECONDS) -> ChatTemplate:
        """`override` is a template, a file that holds one, or the name of one of the model's."""
        sources = _model_templates(tokenizer)
        if override is not None:
            sources = {"default": sources.get(override) or _read_override(override)}
        return cls(sources, tokenizer.special_tokens, seconds)

    def render(
        self,
        messages: Sequence[Any],
        *,
        template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        content_format: str = "auto",
        variables: Mapping[str, Any] | None = None,
        mark: Callable[..., list[Any]] | None = None,
    ) -> str:
        """`mark` is `ControlTokens.mark`."""
        _check_options(add_generation_prompt, continue_final_message, content_format, variables or {})
        tool_list = plain_data(tools, "tools") or None
        if not isinstance(tool_list, list | None):
            raise InvalidRequestError("`tools` must be a list.", "tools")
        source = self._choose(template, has_tools=tool_list is not None)
        conversation = read_messages(messages)
        context = plain_data(variables or {}, "chat_template_kwargs")
        if mark is not None:
            fields = {key: context[key] for key in ("documents", "reasoning_effort") if key in context}
            conversation, tool_list, fields = mark(conversation, tool_list, fields)
            context.update(fields)
        if "developer" not in source:
            # OpenAI's newer name for the system role.
            for message in conversation:
                if message["role"] == "developer":
                    message["role"] = "system"
        if continue_final_message:
            _mark_end(conversation[-1])
        context["add_generation_prompt"] = add_generation_prompt
        try:
            if content_format == "auto":
                content_format = self._detect_format(source)
            fitted = self._fit(source, Conversation(conversation, tool_list, content_format), context)
            prompt = self._show(source, fitted, context)
        except TemplateFailure as failure:
            if failure.kind == "syntax":
                raise InvalidRequestError(_syntax_message(failure), "chat_template") from None
            raise InvalidRequestError(f"The chat template failed on these messages: {failure}", "messages") from None
        require_unicode(prompt, "messages")
        return _cut_at_mark(prompt) if continue_final_message else prompt

    def source(self, template: str | None, *, has_tools: bool) -> str:
        """The text of the template that `render` would use. Empty, if it would find none."""
        try:
            return self._choose(template, has_tools)
        except InvalidRequestError:
            return ""

    def _choose(self, template: str | None, has_tools: bool) -> str:
        if template is not None:
            if len(template) > _MAX_TEMPLATE_CHARS and template not in self.sources.values():
                raise InvalidRequestError(
                    f"`chat_template` has more than {_MAX_TEMPLATE_CHARS:,} characters. Shorten it, or give it to the "
                    "engine with --chat-template.",
                    "chat_template",
                )
            # It is never taken for a file's name: the caller may be a client.
            if template not in self.sources and "{" not in template:
                raise InvalidRequestError(
                    f"`chat_template` {reprlib.repr(template)} is neither a Jinja template nor the name of one of "
                    "the model's. Pass the template's text.",
                    "chat_template",
                )
            return self.sources.get(template, template)
        name = "tool_use" if has_tools and "tool_use" in self.sources else "default"
        if name not in self.sources:
            others = f" It has templates named {', '.join(self.sources)}." if self.sources else ""
            raise InvalidRequestError(
                f"This model has no default chat template.{others} Give one with --chat-template "
                "(`chat_template` in Python), or send a plain prompt.",
                "messages",
            )
        return self.sources[name]

    def _fit(self, source: str, conversation: Conversation, context: Mapping[str, Any]) -> Conversation:
        deadline = thread_time() + self._seconds

        def render(attempt: Conversation) -> str | None:
            if thread_time() > deadline:
                raise TemplateFailure("limit", f"it takes more than {self._seconds:g} s (--max-template-seconds)")
            roles = (message["role"] for message in attempt.messages)
            if ("assistant", "assistant") in pairwise(roles) and self.traits(source).runs_replies_together:
                return None
            try:
                return self._show(source, attempt, context)
            except TemplateFailure as failure:
                if failure.kind != "error":
                    raise
                return None

        if conversation.tools or any("tool_calls" in m or "reasoning" in m for m in conversation.messages):
            conversation = _with_traits(conversation, self.traits(source))
        if fitted := fit(conversation, render):
            return fitted
        # A template that drops even plain turns is made for another job, such as speech, so it is trusted.
        if fit(Conversation(_PLAIN_TURNS, None, conversation.content_format), render) and render(conversation):
            raise InvalidRequestError(
                "The chat template leaves out some of these messages, however they are arranged. Use another template.",
                "messages",
            )
        return conversation

    def _show(self, source: str, conversation: Conversation, context: Mapping[str, Any]) -> str:
        messages = conversation.template_messages()
        if any("tool_calls" in message for message in messages):
            traits = self.traits(source)
            messages = [in_template_form(message, traits) for message in messages]
        preamble = conversation.call_format.preamble if conversation.call_format else None
        return render_with_insertions(
            messages,
            preamble if conversation.inserts_preambles else None,
            lambda marked: self._run(source, marked, {**conversation.variables(), **context}),
        )

    def _run(self, source: str, messages: list[Message], context: Mapping[str, Any]) -> str:
        variables = {**self._special_tokens, "tools": None, "documents": None, **context, "messages": messages}
        variables = in_template_terms(source, variables)
        if source in self.sources.values() or not source:
            return run_template(source, variables, self._seconds)
        try:
            kind, text = self._foreign_templates.run(source, variables)
        except TooCostlyError as error:
            kind, text = "limit", str(error)
        except RecursionError:
            kind, text = "error", "they are nested too deeply"
        if kind == "limit":
            # Not a `TemplateFailure`, after which the probes would each run into the limit again.
            raise InvalidRequestError(f"`chat_template` was stopped: {text}. Simplify it.", "chat_template")
        if kind is not None:
            raise TemplateFailure(kind, text)
        return str(text)

    def _probe_traits(self, source: str) -> TemplateTraits:
        def render(messages: list[Message], tools: list[Any] | None) -> str | None:
            conversation = [with_content_format(message, self._detect_format(source)) for message in messages]
            try:
                return self._run(source, conversation, {"tools": tools, "add_generation_prompt": True})
            except TemplateFailure:
                return None

        return probe_template(source, render)

    def _probe_format(self, source: str) -> str:
        """Whether a template reads content as a string, as a list of parts, or as either."""

        def reads(content: object) -> bool:
            try:
                prompt = self._run(source, [{"role": "user", "content": content}], {})
            except TemplateFailure:
                return False
            # A template that expects a string may print the whole list, with the other key.
            return _MARK.strip() in prompt and "unread_key" not in prompt

        if not reads([{"type": "text", "text": _MARK, "unread_key": 0}]):
            return "string"
        return "either" if reads(_MARK) else "openai"


def _with_traits(conversation: Conversation, traits: TemplateTraits) -> Conversation:
    call_format = CALL_FORMATS.get(traits.call_format or "")
    tools = with_disguised_parameters(conversation.tools) if traits.call_format == "gemma4" else conversation.tools
    conversation = replace(conversation, tools=tools, call_format=call_format, reasoning_block=traits.reasoning_block)
    return tools_as_text(conversation) if traits.ignores_tools else conversation


def _check_options(
    add_generation_prompt: bool,
    continue_final_message: bool,
    content_format: str,
    variables: Mapping[str, Any],
) -> None:
    if add_generation_prompt and continue_final_message:
        raise InvalidRequestError(
            "`continue_final_message` goes on with the last message, and `add_generation_prompt` starts a "
            "new one. Set `add_generation_prompt` to false.",
            "continue_final_message",
        )
    if content_format not in _CONTENT_FORMATS:
        raise InvalidRequestError(
            f"The content format must be one of {', '.join(_CONTENT_FORMATS)}, not {content_format!r}.",
            "chat_template_content_format",
        )
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise InvalidRequestError(
                f"`chat_template_kwargs` cannot set `{name}`. Pass it as an argument of its own.",
                "chat_template_kwargs",
            )


def _mark_end(message: Message) -> None:
    if "tool_calls" in message:
        raise InvalidRequestError(
            "The last message has tool calls, which follow its text, so it cannot be continued. Add their results.",
            "continue_final_message",
        )
    content = message["content"]
    if isinstance(content, str):
        message["content"] += _MARK
    elif content:
        content[-1]["text"] += _MARK


def _cut_at_mark(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_MARK.strip())
    if not mark:
        raise InvalidRequestError(
            "The chat template leaves out the last message's text, so that message cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def _syntax_message(failure: TemplateFailure) -> str:
    return f"The chat template is not valid Jinja{',' if failure.kind == 'syntax' else ':'} {failure}"


def _model_templates(tokenizer: Tokenizer) -> dict[str, str]:
    declared = tokenizer.settings.get("chat_template")
    if (folder := tokenizer.folder) is not None:
        paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        if (folder / "chat_template.jinja").is_file():
            paths["default"] = folder / "chat_template.jinja"
        if paths:
            try:
                return {name: read_text(path) for name, path in paths.items()}
            except (OSError, ValueError) as error:
                raise CheckpointError(
                    f"Cannot read the chat template in {folder}: {error}. Repair it or download it again."
                ) from error
        declared = declared or read_settings(folder / "chat_template.json").get("chat_template")
    if isinstance(declared, list):
        return {entry["name"]: entry["template"] for entry in declared}
    if isinstance(declared, dict):
        return declared
    return {"default": declared} if declared else {}


def _read_override(override: str) -> str:
    source = str(override)
    if "{{" not in source and "{%" not in source:
        try:
            source = _OUTER_BLANK_LINES.sub("", read_text(source))
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"The chat template {source!r} is neither Jinja text nor a file that can be read: {error}"
            ) from error
    try:
        run_template(source, None, _DEFAULT_SECONDS)
    except TemplateFailure as failure:
        raise ConfigurationError(_syntax_message(failure)) from None
    return source
