"""What every protocol's request becomes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from octavo.inputs import ChatMessage
from octavo.text.reply_plan import NamedTool


@dataclass(kw_only=True)
class Call:
    model: str | None
    # Only what the client set, under the names of `SamplingParams`.
    sampling: dict[str, Any]
    stream: bool
    add_special_tokens: bool
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    truncation_side: Literal["left", "right"] = "left"
    mm_processor_kwargs: Mapping[str, Any] | None = None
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
    template: str | None = None
    template_variables: Mapping[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    # In the shape of OpenAI's chat tools.
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
