"""What an output must look like."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from octavo.common import checks
from octavo.errors import InvalidRequestError
from octavo.sampling_params.schemas import Schema, unwrapped

FIELD = "structured_outputs"
# Enough for any indentation. Unbounded, a model can loop in whitespace until its tokens run out.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object")


@dataclass
class StructuredOutputsParams:
    """Exactly one constraint.

    Attributes:
        json: A JSON schema, as a dict, as text or as a pydantic model. After construction it is a dict, without
            any wrapper such as OpenAI's `{"name": ..., "schema": ...}`.
        regex: A pattern that the whole output matches.
        choice: The output is one of these.
        grammar: In Lark's or in llama.cpp's GBNF syntax.
        json_object: Any JSON object.
        disable_any_whitespace: No whitespace between JSON's tokens.
        disable_additional_properties: Unless False, an object with `properties` has no others that its schema does
            not allow.
        whitespace_pattern: A pattern for the whitespace between JSON's tokens.
    """

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    _: KW_ONLY
    disable_any_whitespace: bool = False
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: None = None

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise InvalidRequestError("Octavo does not support structural_tag. Write it as a grammar.", FIELD)
        self.json_object = self.json_object or None
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                f"Give exactly one of {', '.join(_CONSTRAINTS)}; found {' and '.join(given) or 'none'}.", FIELD
            )
        try:
            self._check_types()
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), FIELD) from None

    def _check_types(self) -> None:
        checks.flags(self, "disable_any_whitespace")
        if self.disable_additional_properties is not None:
            checks.flags(self, "disable_additional_properties")
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                raise checks.refusal(name, "a string", getattr(self, name))
        if self.json is not None:
            self.json = _read_schema(self.json)
        if self.choice is not None:
            self.choice = checks.items("choice", self.choice, "a list of strings")
            if not self.choice or not all(isinstance(text, str) for text in self.choice):
                raise checks.refusal("choice", "a list of at least one string", self.choice)


@dataclass(frozen=True)
class TaggedText:
    """A rule for a terminal, which may be empty, and then a tag. Only the compiler knows the tag's special tokens."""

    name: str
    pattern: str
    tag: str


# In llguidance's Lark.
Rule = str | TaggedText


def lark_literal(text: str) -> str:
    """As in JSON, but llguidance refuses a bare DEL too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@dataclass(frozen=True)
class ToolGrammar:
    """One tool's arguments. Both sets of rules define `name`."""

    name: str
    schema: Schema
    rules: Sequence[Rule]
    # For when the schema cannot be enforced.
    fallback: Sequence[Rule]
    # Whether `rules` enforce all that a grammar for JSON would.
    is_exact: bool


@dataclass(frozen=True)
class CallGrammar:
    """What tool calls look like."""

    # A reply is calls, and no answer, once a rule with this capture is complete.
    CAPTURE: ClassVar[str] = "call"

    # They may use the rule `answer_header`, for what stands before an answer.
    rules: Sequence[Rule]
    # Shared by all rules.
    terminals: str
    tools: Sequence[ToolGrammar]


@dataclass(kw_only=True)
class AnswerOrCalls(StructuredOutputsParams):
    """The output obeys the constraint, or else is tool calls."""

    calls: CallGrammar


@dataclass(kw_only=True)
class OnlyCalls(AnswerOrCalls):
    """The output is tool calls. The constraint is their schema as plain JSON, and is refused as any other would be."""


@dataclass(frozen=True)
class ReasoningSpan:
    """The markers between which a model may think freely, before a constraint applies."""

    start: str
    end: str
    # Whether the prompt has already written `start`.
    is_open: bool
    # One of these stands before the answer, with or without reasoning.
    answer_headers: tuple[str, ...] = ()
    # The opener and the closer of a tool call, which a thinking budget does not cut.
    call_tags: tuple[tuple[str, str], ...] = field(default=(), compare=False)


def _read_schema(schema: Any) -> Schema:
    """A copy, made of JSON's own types."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        copy = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except RecursionError:
        raise InvalidRequestError("The schema is nested too deeply to read. Flatten it with $ref.") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"The schema is not JSON: {error}.") from None
    if not isinstance(copy, dict):
        raise checks.refusal("json", "a JSON schema, which is an object", copy)
    return unwrapped(copy)
