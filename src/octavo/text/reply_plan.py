"""Chooses how a model's replies are read, and plans that for each request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from octavo.common.logs import logger
from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.sampling_params import ReasoningSpan, StructuredOutputsParams
from octavo.sampling_params.schemas import Schema
from octavo.sampling_params.structured import AnswerOrCalls, OnlyCalls
from octavo.text.parsers import harmony
from octavo.text.parsers.bare_values import ParameterTypes
from octavo.text.parsers.call_format import CallFormat, CallSyntax
from octavo.text.parsers.call_formats import CALL_FORMATS, HARMONY, PLAIN_JSON, TOOL_PARSERS
from octavo.text.parsers.call_grammar import can_name, choose_syntaxes, write_calls
from octavo.text.parsers.checked_calls import ToolCallPiece, loosen_schemas
from octavo.text.parsers.cursor import Markers
from octavo.text.parsers.reasoning_formats import CHANNELS, REASONING_PARSERS, ReasoningFormat, find_reasoning_format
from octavo.text.parsers.reply_parser import CallRules, Parsed, ReplyParser
from octavo.text.parsers.tool_schemas import call_schema, read_tools
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.templates.tool_prompts import CALLED, HOW_TO_CALL
from octavo.text.tokenizer import Tokenizer

__all__ = [
    "AllowedTools",
    "NamedTool",
    "Parsed",
    "ParserChoice",
    "ReplyParser",
    "ReplyPlan",
    "ToolCallPiece",
    "demands_call",
]


@dataclass(frozen=True)
class NamedTool:
    """The `tool_choice` that demands a call of one tool."""

    name: str


@dataclass(frozen=True)
class AllowedTools:
    """The `tool_choice` that limits calls to some tools. The prompt keeps all, so its prefix stays cached."""

    names: tuple[str, ...]
    is_required: bool


def demands_call(tool_choice: str | NamedTool | AllowedTools) -> bool:
    if isinstance(tool_choice, AllowedTools):
        return tool_choice.is_required
    return isinstance(tool_choice, NamedTool) or tool_choice == "required"


@dataclass(frozen=True)
class ReplyPlan:
    structured_outputs: StructuredOutputsParams | None
    reasoning: ReasoningSpan | None
    # Tokens that end a reply in this format, whether or not the checkpoint lists them.
    end_token_ids: Sequence[int]
    _rules: CallRules
    _hidden: Markers | None
    _reasoning_format: ReasoningFormat | None

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether to turn `skip_special_tokens` off. The parser then removes them itself."""
        return self._hidden is not None

    @property
    def checks_calls(self) -> bool:
        """Whether a parser's last `feed` may wait for a subprocess."""
        return bool(self._rules.checked)

    def new_parser(self) -> ReplyParser | None:
        """A parser for one choice, or None if the text is all content."""
        if self.reasoning is None and not self._rules.formats:
            return None
        return ReplyParser(self.reasoning, self._rules, self._hidden, self._reasoning_format)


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
        self._added_ids = {token: token_id for token_id, token in tokenizer.added_tokens.items()}
        source = chat_template.source(template, has_tools=False)
        self._header = chat_template.traits(source).reply_header
        self._traits = chat_template.traits(chat_template.source(template, has_tools=True))
        self.tool_format = TOOL_PARSERS[tool_call_parser] if tool_call_parser else self._traits.call_format
        self.reasoning_format = find_reasoning_format(source + self._header, reasoning_parser)
        # Harmony's calls and reasoning are messages of one kind, so it reads both or neither.
        if self.tool_format == "openai" and reasoning_parser is None:
            self.reasoning_format = CHANNELS
        if self.reasoning_format is CHANNELS:
            self.tool_format = self.tool_format or "openai"
        elif self.tool_format == "openai":
            if tool_call_parser:
                raise ConfigurationError(
                    "--tool-call-parser openai reads the reasoning too. Leave --reasoning-parser out, or make it "
                    "openai_gptoss."
                )
            self.tool_format = None
        self._has_special_tokens = lru_cache(maxsize=16)(self._find_special_tokens)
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
        _check_name("--tool-call-parser", tool_call_parser, TOOL_PARSERS)
        _check_name("--reasoning-parser", reasoning_parser, REASONING_PARSERS)

    def for_template(self, template: str | None) -> ParserChoice:
        """The choice for a request that may bring a chat template of its own."""
        return self if template is None else ParserChoice(*self._origin, template)

    def reasoning_after(self, prompt_text: str) -> ReasoningSpan | None:
        """The reasoning that a reply to this prompt may have, if any."""
        if self.reasoning_format is None or not (span := self.reasoning_format.span_after(prompt_text, self._header)):
            return None
        form = CALL_FORMATS[self.tool_format or "hermes"]
        return replace(span, call_tags=tuple(zip(form.openers[::-1], form.closers[::-1], strict=False)))

    def plan(
        self,
        prompt_text: str,
        tools: Sequence[Any] | None,
        tool_choice: str | NamedTool | AllowedTools = "auto",
        parallel_tool_calls: bool = True,
        answer: StructuredOutputsParams | None = None,
    ) -> ReplyPlan:
        """`answer` is the request's own constraint, beside which "auto" lets the model call tools instead."""
        schemas = read_tools(tools)
        types = {name: ParameterTypes(parameters) for name, parameters in schemas.items()}
        allowed = None
        if isinstance(tool_choice, AllowedTools):
            schemas = allowed = _chosen(schemas, tool_choice.names)
            tool_choice = "required" if tool_choice.is_required else "auto"
        tags = self.reasoning_format
        reasoning = self.reasoning_after(prompt_text)
        # Harmony has no calls within an answer that is being continued.
        own = None if self.tool_format == "openai" and reasoning is None else self.tool_format
        constraint: StructuredOutputsParams | None = None
        openings: list[str] | None = None if answer is None else []
        formats: list[CallFormat] = []
        checked: dict[str, Schema] = {}
        if demands_call(tool_choice):
            allows_several = parallel_tool_calls and tool_choice == "required"
            name = "hermes" if self._describes_tools(prompt_text) else own
            constraint, form, checked = self._forced(name, _demanded(schemas, tool_choice), allows_several)
            formats, openings = [form], [""]
        elif tool_choice not in ("auto", "none"):
            raise InvalidRequestError(
                f'`tool_choice` must be "auto", "none", "required" or a named tool, not {tool_choice!r}.', "tool_choice"
            )
        elif tool_choice == "auto" and schemas and answer is not None:
            syntaxes = choose_syntaxes(self._own_formats(own, prompt_text), schemas, answer)
            constraint = AnswerOrCalls(**vars(answer), calls=write_calls(syntaxes, schemas, parallel_tool_calls))
            formats = list(dict.fromkeys(form for form, _ in syntaxes))
            openings = [syntax.opening(name) for form, syntax in syntaxes if form is not HARMONY for name in schemas]
        elif tool_choice == "auto" and types and answer is None:
            formats = self._free_formats(prompt_text)

        if tags and tags.resumes_after and reasoning is None and openings is None:
            reasoning = ReasoningSpan(tags.start, tags.end, is_open=False)
        markers = [marker for form in formats for marker in (*form.openers, *form.closers, *form.inner_markers)]
        if tags and reasoning:
            markers += [tags.start, tags.end, *(tags.answer_tags or ()), *(harmony.MESSAGE_ENDS * (tags is CHANNELS))]
        hides = self._has_special_tokens(" ".join(markers)) or (tags and reasoning and tags.strays)
        has_short_ids = self._traits.needs_short_ids or self.tool_format == "mistral"
        rules = CallRules(formats, types, parallel_tool_calls, has_short_ids, openings, checked, allowed)
        end_tokens = CALL_FORMATS[self.tool_format].end_tokens if self.tool_format else ()
        end_token_ids = [self._added_ids[token] for token in end_tokens if token in self._added_ids]
        return ReplyPlan(constraint, reasoning, end_token_ids, rules, self._hidden if hides else None, tags)

    def _find_special_tokens(self, text: str) -> bool:
        return any(token in text for token in self._special_tokens)

    @cached_property
    def _hidden(self) -> Markers:
        return Markers([*self._special_tokens, *(self.reasoning_format.strays if self.reasoning_format else ())])

    def _forced(
        self, name: str | None, schemas: dict[str, Schema], allows_several: bool
    ) -> tuple[StructuredOutputsParams, CallFormat, dict[str, Schema]]:
        """In the named format, or else in plain JSON. The last result has the schemas that are left to be checked."""
        loose, inexact = loosen_schemas(schemas)
        schema = call_schema(loose, allows_several=allows_several)
        constraint, used = StructuredOutputsParams(json=schema), PLAIN_JSON
        if name is not None:
            form = CALL_FORMATS[name]
            if syntaxes := [(form, syntax) for syntax in self._own_syntaxes(form) if can_name(syntax, schemas)]:
                calls = write_calls(syntaxes, loose, allows_several, is_forced=True)
                # JSON may enforce more, but that is not worth taking the model's own format from its other tools.
                if any(tool.is_exact for tool in calls.tools) and not any(t.rules is t.fallback for t in calls.tools):
                    constraint, used = OnlyCalls(json=schema, calls=calls), form
                    inexact |= {name for name, tool in zip(loose, calls.tools, strict=True) if not tool.is_exact}
        return constraint, used, {name: schemas[name] for name in inexact}

    def _own_syntaxes(self, form: CallFormat) -> Sequence[CallSyntax]:
        """Of a format's variants, those that the template writes, or else the first whose opener is a token."""
        if form is HARMONY:
            return form.syntaxes
        rendered = "".join(self._traits.rendered_call.split())
        if shown := [syntax.opening(CALLED) for syntax in form.syntaxes if syntax.opening(CALLED) in rendered]:
            return [syntax for syntax in form.syntaxes if syntax.opening(CALLED) == max(shown, key=len)]
        tokens = tuple(opener for opener in form.openers if opener in self._added_ids)
        return [syntax for syntax in form.syntaxes if syntax.before.startswith(tokens)] or form.syntaxes[:1]

    def _describes_tools(self, prompt_text: str) -> bool:
        # If the template fails on this request's tools, the prompt describes them as text too.
        return self._traits.ignores_tools or HOW_TO_CALL in prompt_text

    def _own_formats(self, name: str | None, prompt_text: str) -> list[CallFormat]:
        """The formats in which the model may call a tool unforced."""
        names = [name] if name else []
        if self._describes_tools(prompt_text):
            names.append("hermes")
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "This model's chat template ignores tools, or fails on these, so Octavo describes them in the "
                    "first message. The model may not have been trained to call them: "
                    '`tool_choice` "required" forces a call.'
                )
        return [CALL_FORMATS[name] for name in dict.fromkeys(names)]

    def _free_formats(self, prompt_text: str) -> list[CallFormat]:
        if not (formats := self._own_formats(self.tool_format, prompt_text)):
            raise InvalidRequestError(
                '`tool_choice` "auto" needs to read this model\'s tool calls, and its chat template shows none of the '
                f'formats that Octavo knows ({", ".join(CALL_FORMATS)}). Set `tool_choice` to "required", "none" '
                "or a named tool, or start the server with --tool-call-parser if the model writes one of those.",
                "tool_choice",
            )
        # Models whose calls are XML within these tags sometimes write their forerunners' JSON.
        hermes = CALL_FORMATS["hermes"]
        return list(dict.fromkeys([*formats, hermes])) if hermes.openers[0] in formats[0].openers else formats


def _check_name(flag: str, name: str | None, known: Mapping[str, object]) -> None:
    if name and name not in known:
        raise ConfigurationError(
            f"Octavo has no {flag} {name!r}. Choose one of {', '.join(sorted(known))}, "
            "or leave the flag out to detect the format from the chat template."
        )


def _demanded(schemas: dict[str, Schema], tool_choice: str | NamedTool) -> dict[str, Schema]:
    if not schemas:
        raise InvalidRequestError("`tool_choice` demands a call, so `tools` must hold at least one tool.", "tools")
    return _chosen(schemas, [tool_choice.name]) if isinstance(tool_choice, NamedTool) else schemas


def _chosen(schemas: dict[str, Schema], names: Sequence[str]) -> dict[str, Schema]:
    for name in names:
        if name not in schemas:
            raise InvalidRequestError(
                f"`tool_choice` names {name!r}, which is not in `tools`. Choose one of {', '.join(schemas)}.",
                "tool_choice",
            )
    return {name: schemas[name] for name in names}
