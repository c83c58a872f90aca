"""Shows every kind of tool of the Responses API to the model as a function, and reads its calls back."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json

from octavo.common.logs import logger
from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.openai.translation import Node, function_tool
from octavo.text.reply_plan import NamedTool

ToolKind: TypeAlias = Literal["function", "custom", "tool_search"]
Mode: TypeAlias = Literal["auto", "none", "required"]

# The one parameter of the function that stands for a custom tool.
CUSTOM_INPUT = "input"
TOOL_SEARCH = "tool_search"
# OpenAI's servers run these. A type may have a suffix, as in web_search_preview.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("programmatic_tool_calling", TOOL_SEARCH),
)
# Tools that have no namespace are in this one.
_DEFAULT_NAMESPACE = "functions"
# Each of its tools repeats the name, so a long one would multiply the size of a request.
_MAX_NAMESPACE_LENGTH = 128
_GRAMMAR_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


@dataclass(frozen=True)
class Tool:
    kind: ToolKind
    name: str
    namespace: str | None = None
    # In the shape of OpenAI's chat tools.
    definition: dict[str, Any] | None = None
    # A custom tool's syntax and the grammar's text.
    grammar: tuple[str, str] | None = None
    is_deferred: bool = False

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    def constraint(self) -> StructuredOutputsParams | None:
        if self.grammar is None:
            return None
        syntax, text = self.grammar
        return StructuredOutputsParams(regex=text) if syntax == "regex" else StructuredOutputsParams(grammar=text)


class Toolbox:
    """A request's tools: those of `tools`, and those that its items add."""

    def __init__(self, tools: Iterable[Node], items: Iterable[Node], choice: Mode | Node) -> None:
        self._tools: dict[str, Tool] = {}
        self._add(tools)
        for item in items:
            if item.get("type", str) in ("additional_tools", "tool_search_output"):
                self._add(item.children("tools"), is_loaded=item.values["type"] == "tool_search_output")
        # Without a search that the client runs, nothing would ever load a deferred tool.
        can_search = any(tool.kind == TOOL_SEARCH for tool in self._tools.values())
        self.shown = [tool for tool in self._tools.values() if not (can_search and tool.is_deferred)]
        self.choice = choice if isinstance(choice, str) else self._choose(choice)
        if self.choice == "required" and not self.shown:
            raise InvalidRequestError(
                "`tool_choice` demands a call, but there is no tool that the client runs, and Octavo runs none itself.",
                "tool_choice",
            )
        # A grammar cannot hold inside a JSON string, so the model writes this tool's input as its whole answer.
        self.dictated = self._forced_with_grammar()
        if self.dictated is not None:
            self.choice = "none"

    def called(self, name: str) -> Tool:
        """Instructions often name a tool without its namespace, so the model may too."""
        if name in self._tools:
            return self._tools[name]
        matches = self._by_other_name.get(name, [])
        return matches[0] if len(matches) == 1 else Tool("function", name)

    @cached_property
    def _by_other_name(self) -> dict[str, list[Tool]]:
        """`allowed_tools` may name every tool, so a search for each would take quadratic time."""
        index: dict[str, list[Tool]] = {}
        for tool in self._tools.values():
            for name in (tool.name, f"{tool.namespace}.{tool.name}"):
                index.setdefault(name, []).append(tool)
        return index

    def _add(self, nodes: Iterable[Node], is_loaded: bool = False) -> None:
        """A tool takes the place of one that an earlier list gave."""
        added: set[str] = set()
        for node in nodes:
            members, namespace, preface = [node], None, None
            if node.need("type", str) == "namespace":
                members = list(node.children("tools"))
                namespace, preface = namespace_name(node), node.get("description", str)
            for member in members:
                if hosted := _hosted_type(member):
                    _warn_once_of_hosted_tool(hosted)
                    continue
                # Only the first tool carries the namespace's description, which can be long.
                tool, preface = _read_tool(member, namespace, preface, is_loaded), None
                name = tool.full_name
                earlier = self._tools.get(name, tool)
                if name in added or earlier.name != tool.name:
                    field = f"{member.path}.name"
                    raise InvalidRequestError(f"`{field}` must be unique, and two tools are named {name!r}.", field)
                added.add(name)
                self._tools[name] = tool

    def _choose(self, choice: Node) -> Mode | NamedTool:
        if choice.need("type", str) != "allowed_tools":
            tool = self._find(choice)
            if tool not in self.shown:
                self.shown.append(tool)
            return NamedTool(tool.full_name)
        allowed = [self._find(node) for node in choice.children("tools") if not _hosted_type(node)]
        self.shown = list({tool.full_name: tool for tool in allowed}.values())
        if (mode := choice.need("mode", str)) not in ("auto", "required"):
            raise choice.refusal("mode", 'Use "auto" or "required".')
        return "auto" if mode == "auto" else "required"

    def _find(self, node: Node) -> Tool:
        if (kind := node.need("type", str)) == TOOL_SEARCH and TOOL_SEARCH in self._tools:
            return self._tools[TOOL_SEARCH]
        if kind not in ("function", "custom"):
            raise node.refusal("type", 'It runs no tools itself: name a "function" or a "custom" tool.')
        tool = self.called(full_name(node.get("namespace", str), node.need("name", str)))
        if tool.definition is None:
            raise node.refusal("name", "Name one of `tools`.")
        return tool

    def _forced_with_grammar(self) -> Tool | None:
        if self.choice in ("auto", "none"):
            return None
        forced = [self._tools[self.choice.name]] if isinstance(self.choice, NamedTool) else self.shown
        with_grammar = next((tool for tool in forced if tool.grammar), None)
        if with_grammar is not None and len(forced) > 1:
            raise InvalidRequestError(
                f"Octavo enforces the grammar of {with_grammar.name!r} only if `tool_choice` demands that tool alone. "
                'Name one tool, or use "auto".',
                "tool_choice",
            )
        return with_grammar


def namespace_name(namespace: Node) -> str:
    if len(name := namespace.need("name", str)) > _MAX_NAMESPACE_LENGTH:
        raise namespace.refusal("name", f"Use at most {_MAX_NAMESPACE_LENGTH} characters.")
    return name


def full_name(namespace: str | None, name: str) -> str:
    """The model's name for a tool. A dot would not suit every format of calls."""
    return name if not namespace or namespace == _DEFAULT_NAMESPACE else f"{namespace.removesuffix('__')}__{name}"


def custom_input(arguments: str, is_unfinished: bool) -> str:
    """The text in a custom tool's arguments. If they hold no one text, the tool gets them whole, and can object."""
    with suppress(ValueError):
        values = from_json(arguments, allow_partial="trailing-strings" if is_unfinished else False)
        if isinstance(values, dict):
            # A model may give its only argument another name.
            values = next(iter(values.values()), "") if len(values) <= 1 else values.get(CUSTOM_INPUT)
        if isinstance(values, str):
            return values
    return arguments


@cache
def _warn_once_of_hosted_tool(kind: str) -> None:
    logger.warning("A request has the hosted tool %s, which Octavo cannot run. The model is not shown it.", kind)


def _hosted_type(node: Node) -> str | None:
    kind = node.need("type", str)
    if kind == TOOL_SEARCH and node.get("execution", str) == "client":
        return None
    return next((hosted for hosted in _HOSTED if kind.startswith(hosted)), None)


def _read_tool(node: Node, namespace: str | None, preface: str | None, is_loaded: bool) -> Tool:
    kind: ToolKind
    values, grammar, notes = dict(node.values), None, [preface, node.get("description", str)]
    match node.need("type", str):
        case "function":
            kind = "function"
        case "tool_search":
            kind, values["name"] = "tool_search", TOOL_SEARCH
        case "custom":
            kind, grammar = "custom", _read_grammar(node)
            values["parameters"] = {
                "type": "object",
                "properties": {CUSTOM_INPUT: {"type": "string"}},
                "required": [CUSTOM_INPUT],
            }
            notes.append(f"Give the tool's whole text as `{CUSTOM_INPUT}`.")
            if grammar is not None:
                notes.append(f"It must match this {_GRAMMAR_NAMES[grammar[0]]}:\n{grammar[1]}")
        case _:
            raise node.refusal("type", 'Describe the tool yourself, with the type "function" or "custom".')
    name = Node(values, node.path).need("name", str)
    values["name"] = full_name(namespace, name)
    if not (name and values["name"].isprintable()):
        raise node.refusal("name", "A tool and its namespace need names of printable characters.")
    values["description"] = "\n\n".join(filter(None, notes)) or values.get("description")
    definition = function_tool(Node(values, node.path), "parameters")
    return Tool(kind, name, namespace, definition, grammar, bool(node.get("defer_loading", bool)) and not is_loaded)


def _read_grammar(tool: Node) -> tuple[str, str] | None:
    if tool.get("format", dict) is None or (form := tool.child("format")).need("type", str) == "text":
        return None
    if form.need("type", str) != "grammar":
        raise form.refusal("type", 'Use "text" or "grammar".')
    if (syntax := form.need("syntax", str)) not in _GRAMMAR_NAMES:
        raise form.refusal("syntax", 'Use "lark" or "regex".')
    return syntax, form.need("definition", str)
