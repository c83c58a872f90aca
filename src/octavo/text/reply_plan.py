"""Chooses how a model's replies are read, and plans that for each request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from octavo.common.logs import logger
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams
from octavo.sampling_params.schemas import Schema
from octavo.sampling_params.structured import AnswerOrCalls
from octavo.text.parsers.call_formats import CALL_FORMATS, FORCED, CallFormat
from octavo.text.parsers.call_grammar import choose_syntaxes, write_calls
from octavo.text.parsers.cursor import Markers
from octavo.text.parsers.reply_parser import CallRules, Parsed, ReplyParser, ToolCallPiece
from octavo.text.parsers.tool_schemas import call_schema, read_tools
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.templates.tool_prompts import HOW_TO_CALL
from octavo.text.tokenizer import Tokenizer

__all__ = ["NamedTool", "Parsed", "ParserChoice", "ReplyParser", "ReplyPlan", "ToolCallPiece"]

_THINK_TAGS = ("<think>", "</think>")
_TOOL_PARSERS = {name: name for name in CALL_FORMATS} | {"llama4_json": "llama3_json", "llama4_pythonic": "pythonic"}
_REASONING_PARSERS = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "qwen3"), _THINK_TAGS),
    "mistral": ("[THINK]", "[/THINK]"),
    "none": None,
}


@dataclass(frozen=True)
class NamedTool:
    """The `tool_choice` that demands a call of one tool."""

    name: str


@dataclass(frozen=True)
class ReplyPlan:
    structured_outputs: StructuredOutputsParams | None
    reasoning: ReasoningSpan | None
    _rules: CallRules
    _hidden: Markers | None

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether to turn `skip_special_tokens` off. The parser then removes them itself."""
        return self._hidden is not None

    def new_parser(self) -> ReplyParser | None:
        """A parser for one choice, or None if the text is all content."""
        if self.reasoning is None and not self._rules.formats:
            return None
        return ReplyParser(self.reasoning, self._rules, self._hidden)


class ParserChoice:
    """A model's format of tool calls and its reasoning tags. Safe to share between threads."""

    def __init__(
        self,
        chat_template: ChatTemplate,
        tokenizer: Tokenizer,
        tool_call_parser: str | None,
        reasoning_parser: str | None,
        template: str | None = None,
    ) -> None:
        self._origin = (chat_template, tokenizer, tool_call_parser, reasoning_parser)
        self._special_tokens = {tokenizer.added_tokens[token_id] for token_id in tokenizer.special_token_ids}
        source = chat_template.source(template, has_tools=False)
        self._header = chat_template.traits(source).reply_header
        self._traits = chat_template.traits(chat_template.source(template, has_tools=True))
        self.tool_format = _TOOL_PARSERS[tool_call_parser] if tool_call_parser else self._traits.call_format
        if reasoning_parser:
            self.reasoning_tags = _REASONING_PARSERS[reasoning_parser]
        else:
            found = [tags for tags in _REASONING_PARSERS.values() if tags and any(tag in source for tag in tags)]
            self.reasoning_tags = found[0] if found else None
        self._has_warned = False

    @classmethod
    def detect(
        cls,
        chat_template: ChatTemplate,
        tokenizer: Tokenizer,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> ParserChoice:
        """A parser that is named overrides what the template shows."""
        cls.check_names(tool_call_parser, reasoning_parser)
        return cls(chat_template, tokenizer, tool_call_parser, reasoning_parser)

    @staticmethod
    def check_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
        """Needs no model, so a wrong name can be refused before one loads."""
        _check_name("--tool-call-parser", tool_call_parser, _TOOL_PARSERS)
        _check_name("--reasoning-parser", reasoning_parser, _REASONING_PARSERS)

    def for_template(self, template: str | None) -> ParserChoice:
        """The choice for a request that may bring a chat template of its own."""
        return self if template is None else ParserChoice(*self._origin, template)

    def plan(
        self,
        prompt_text: str,
        tools: Sequence[Any] | None,
        tool_choice: str | NamedTool = "auto",
        parallel_tool_calls: bool = True,
        answer: StructuredOutputsParams | None = None,
    ) -> ReplyPlan:
        """`answer` is the request's own constraint, beside which "auto" lets the model call tools instead."""
        schemas = read_tools(tools)
        constraint = openings = None
        formats: list[CallFormat] = []
        if isinstance(tool_choice, NamedTool) or tool_choice == "required":
            allows_several = parallel_tool_calls and tool_choice == "required"
            schema = call_schema(_demanded(schemas, tool_choice), allows_several=allows_several)
            constraint = StructuredOutputsParams(json=schema)
            formats = [FORCED]
        elif tool_choice not in ("auto", "none"):
            raise InvalidRequestError(
                f'`tool_choice` must be "auto", "none", "required" or a named tool, not {tool_choice!r}.', "tool_choice"
            )
        elif tool_choice == "auto" and schemas and answer is not None:
            syntaxes = choose_syntaxes(self._own_formats(prompt_text), schemas, answer)
            constraint = AnswerOrCalls(**vars(answer), calls=write_calls(syntaxes, schemas, parallel_tool_calls))
            formats = [CALL_FORMATS[name] for name in dict.fromkeys(syntax.format for syntax in syntaxes)]
            openings = [syntax.opening(name) for syntax in syntaxes for name in schemas]
        elif tool_choice == "auto" and schemas:
            formats = self._free_formats(prompt_text)

        reasoning = self._reasoning_after(prompt_text)
        markers = [marker for form in formats for marker in (*form.openers, *form.inner_markers)]
        if reasoning is not None:
            markers += [reasoning.start, reasoning.end]
        has_short_ids = self._traits.needs_short_ids or self.tool_format == "mistral"
        rules = CallRules(formats, frozenset(schemas), parallel_tool_calls, has_short_ids, openings)
        hidden = None if self._special_tokens.isdisjoint(markers) else self._hidden
        return ReplyPlan(constraint, reasoning, rules, hidden)

    @cached_property
    def _hidden(self) -> Markers:
        return Markers(self._special_tokens)

    def _own_formats(self, prompt_text: str) -> list[str]:
        """The names of the formats in which the model may call a tool unforced."""
        names = [self.tool_format] if self.tool_format else []
        # If the template fails on this request's tools, the prompt describes them as text too.
        if self._traits.ignores_tools or HOW_TO_CALL in prompt_text:
            names.append("hermes")
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "This model's chat template ignores tools, or fails on these, so Octavo describes them in the "
                    "first message. The model may not have been trained to call them: "
                    '`tool_choice` "required" forces a call.'
                )
        return names

    def _free_formats(self, prompt_text: str) -> list[CallFormat]:
        if not (names := self._own_formats(prompt_text)):
            raise InvalidRequestError(
                '`tool_choice` "auto" needs to read this model\'s tool calls, and its chat template shows none of the '
                f'formats that Octavo knows ({", ".join(CALL_FORMATS)}). Set `tool_choice` to "required", "none" '
                "or a named tool, or start the server with --tool-call-parser if the model writes one of those.",
                "tool_choice",
            )
        return [CALL_FORMATS[name] for name in dict.fromkeys(names)]

    def _reasoning_after(self, prompt_text: str) -> ReasoningSpan | None:
        """Looks only at the reply's own beginning, since a user's message may hold the tags too."""
        if self.reasoning_tags is None:
            return None
        start, end = self.reasoning_tags
        ending = prompt_text.rstrip()
        if ending.endswith(end):
            return None
        if ending.endswith(start):
            return ReasoningSpan(start, end, is_open=True)
        header = self._header.partition(start)[0].partition(end)[0].strip()
        if header and header in prompt_text:
            # A final message that is being continued.
            begun = prompt_text.rpartition(header)[2].lstrip()
            if begun.startswith(start):
                return None if end in begun else ReasoningSpan(start, end, is_open=True)
        return ReasoningSpan(start, end, is_open=False)


def _check_name(flag: str, name: str | None, known: Mapping[str, object]) -> None:
    if name and name not in known:
        raise ConfigurationError(
            f"Octavo has no {flag} {name!r}. Choose one of {', '.join(sorted(known))}, "
            "or leave the flag out to detect the format from the chat template."
        )


def _demanded(schemas: dict[str, Schema], tool_choice: str | NamedTool) -> dict[str, Schema]:
    if not schemas:
        raise InvalidRequestError("`tool_choice` demands a call, so `tools` must hold at least one tool.", "tools")
    if not isinstance(tool_choice, NamedTool):
        return schemas
    if tool_choice.name not in schemas:
        raise InvalidRequestError(
            f"`tool_choice` names {tool_choice.name!r}, which is not in `tools`. Choose one of {', '.join(schemas)}.",
            "tool_choice",
        )
    return {tool_choice.name: schemas[tool_choice.name]}
