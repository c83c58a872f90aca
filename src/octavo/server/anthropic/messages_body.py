"""The request of Anthropic's Messages API, and its translation into a chat."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import Field

from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.anthropic.history import History
from octavo.server.anthropic.tools import NO_TOOLS_RUN, Tools
from octavo.server.openai.translation import Node, TranslatedBody, nodes
from octavo.server.serving.served_model import ChatCall

_STATELESS = "It stores nothing: send the whole conversation in `messages`."
# Whether the model thinks before its answer. No template has a switch for thinking only between calls.
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}


class CountTokensBody(TranslatedBody):
    refused: ClassVar = {
        **dict.fromkeys(("container", "mcp_servers"), NO_TOOLS_RUN),
        **dict.fromkeys(("thread", "resumption", "compaction"), _STATELESS),
    }
    without_effect = frozenset(
        {
            *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"),
            *("billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"),
            *("user_profile_id", "workspace_id"),
        }
    )

    messages: list[Any]
    system: str | list[Any] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[Any] = Field([])
    tool_choice: dict[str, Any] = Field({"type": "auto"})
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] = Field({})
    # The older name of `output_config.format`.
    output_format: dict[str, Any] | None = None
    context_management: dict[str, Any] = Field({})

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.get("display") != "omitted"

    def to_call(self) -> ChatCall:
        self.check_other_fields()
        self._check_context_edits()
        tools = Tools(nodes(self.tools, "tools"))
        history = History(self.system, self.messages, tools)
        if not self.messages or not (messages := history.conversation.messages()):
            raise InvalidRequestError("`messages` must hold at least one message with content.", "messages")
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        choice = Node(self.tool_choice, "tool_choice")
        output = Node(self.output_config, "output_config")
        format_field = "output_format" if self.output_format else "output_config.format"
        constraint = _constraint(self.output_format or output.get("format", dict), format_field)
        tool_choice = tools.choose(choice)
        names = {"prompt": "messages", "continue_final_message": "messages", "stop": "stop_sequences"}
        sampling = {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
        if (budget := Node(self.thinking or {}, "thinking").get("budget_tokens", int)) is not None:
            if self.thinking_token_budget not in (None, budget):
                raise InvalidRequestError(
                    "`thinking.budget_tokens` and `thinking_token_budget` differ. Use one.", "thinking_token_budget"
                )
            sampling["thinking_token_budget"], names["thinking_token_budget"] = budget, "thinking.budget_tokens"
        return ChatCall(
            messages=messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            tools=list(tools.available.values()) or None,
            listed_tools=tools.listed,
            tool_choice=tool_choice,
            parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
            reasoning_effort=history.effort or output.get("effort", str),
            **self.call_fields(
                sampling=sampling,
                constraint=constraint,
                thinks=self._thinks(),
                field_names={**names, **history.conversation.paths()},
            ),
        )

    def _check_context_edits(self) -> None:
        for edit in nodes(self.context_management.get("edits") or [], "context_management.edits"):
            # The chat template decides how much of the earlier thinking the model sees.
            if not (kind := edit.need("type", str)).startswith("clear_thinking_"):
                # On these words of Anthropic's, Claude Code stops asking for the edit.
                raise InvalidRequestError(
                    f"Octavo does not support the '{kind:.64}' context management strategy of `{edit.path}`. "
                    "Shorten `messages` yourself.",
                    edit.path,
                )

    def _thinks(self) -> bool | None:
        if self.thinking is None:
            return None
        thinking = Node(self.thinking, "thinking")
        if (kind := thinking.need("type", str)) not in _THINKING_TYPES:
            raise thinking.refusal("type", f"Use one of: {', '.join(_THINKING_TYPES)}.")
        return _THINKING_TYPES[kind]


class MessagesBody(CountTokensBody):
    max_tokens: int


def _constraint(values: dict[str, Any] | None, field: str) -> tuple[str, StructuredOutputsParams] | None:
    if values is None:
        return None
    form = Node(values, field)
    if form.need("type", str) != "json_schema":
        raise form.refusal("type", 'Use "json_schema".')
    return field, StructuredOutputsParams(json=form.need("schema", dict))
