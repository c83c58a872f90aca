"""A request's tools: those that the prompt lists, those that the conversation loads later, and those left out."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

from octavo.common.logs import logger
from octavo.errors import InvalidRequestError
from octavo.server.openai.translation import Node, function_tool
from octavo.text.reply_plan import NamedTool

NO_TOOLS_RUN = "It runs no tools itself: give each tool a `name` and an `input_schema`."
# How the types of the tools that Anthropic's servers run begin.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_", "wait_", "mcp_toolset")
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}


class Tools:
    """A tool that is loaded later is described where that happens, so that the prompt before it stays cached."""

    def __init__(self, tools: Iterable[Node]) -> None:
        self._defined: dict[str, dict[str, Any]] = {}
        self._hosted: dict[str, Node] = {}
        declared = [(tool, function) for tool in tools if (function := self._define(tool))]
        # Without the hosted search, nothing would ever load the deferred tools.
        lists_all = any(tool.need("type", str).startswith("tool_search_") for tool in self._hosted.values())
        self.listed = [function for tool, function in declared if not tool.get("defer_loading", bool) or lists_all]
        # By name, those that the model may call.
        self.available = {tool["function"]["name"]: tool for tool in self.listed}
        if len(self.available) < len(self.listed):
            raise InvalidRequestError("Two of `tools` have the same name. Give each its own.", "tools")
        self._described = dict(self.available)

    def load(self, name: str) -> str:
        """Returns what the model is told. The history may name a tool that the client no longer has."""
        if (tool := self._defined.get(name)) is None:
            return self.remove(name)
        self.available[name] = tool
        if self._described.get(name) is tool:
            return f"The tool {name} is available."
        self._described[name] = tool
        return f"The tool {name} is now available. Call it like any other:\n{json.dumps(tool, ensure_ascii=False)}"

    def remove(self, name: str) -> str:
        self.available.pop(name, None)
        return f"The tool {name} is not available."

    def change(self, block: Node) -> str:
        """Follows a `tool_addition` or a `tool_removal`, and returns what the model is told."""
        tool = block.child("tool")
        match tool.need("type", str), block.need("type", str):
            case "tool_reference", "tool_addition":
                return self.load(tool.need("name", str))
            case "tool_reference", "tool_removal":
                return self.remove(tool.need("name", str))
            case "tool_definition", "tool_addition":
                function = self._define(tool.child("definition"))
                return "" if function is None else self.load(function["function"]["name"])
            case "mcp_tool_reference" | "mcp_toolset_reference", _:
                return ""
        raise tool.refusal("type", 'Use "tool_reference", or "tool_definition" to add a tool.')

    def choose(self, choice: Node) -> Literal["auto", "none", "required"] | NamedTool:
        """Call this after the history has been read."""
        if (kind := choice.need("type", str)) == "tool":
            name = choice.need("name", str)
            if name in self._defined and name not in self._described:
                self.load(name)
                self.listed.append(self._defined[name])
            if name in self._hosted and name not in self._defined:
                raise self._hosted[name].refusal("type", f"`tool_choice` forces this tool. {NO_TOOLS_RUN}")
            return NamedTool(name)
        if kind not in _CHOICES:
            raise choice.refusal("type", 'Use "auto", "any", "tool" or "none".')
        if kind == "any" and not self.available and (hosted := next(iter(self._hosted.values()), None)):
            raise hosted.refusal("type", f"`tool_choice` forces this tool. {NO_TOOLS_RUN}")
        return _CHOICES[kind]

    def _define(self, tool: Node) -> dict[str, Any] | None:
        kind = tool.get("type", str) or "custom"
        if kind.startswith(_HOSTED):
            _warn_once_of_hosted_tool()
            self._hosted[tool.get("name", str) or kind] = tool
            return None
        if kind != "custom":
            raise tool.refusal("type", "Give each tool a `name` and an `input_schema`, and no type.")
        function = self._defined[tool.need("name", str)] = function_tool(tool, "input_schema")
        return function


@cache
def _warn_once_of_hosted_tool() -> None:
    logger.warning("A request offers a tool that Anthropic's servers would run. The model is not shown such tools.")
