"""Gives a template the request's settings under the names and values that it reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from octavo.text.parsers.reasoning_formats import CHANNELS

_THINKING_SWITCH = re.compile(r"enable_thinking|thinking_budget|\b(?:if|elif|not|and) thinking\b")
# Harmony has three levels, and cannot turn reasoning off.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def in_template_terms(source: str, variables: Mapping[str, Any]) -> dict[str, Any]:
    """A variable that the caller has set under the template's own name stays."""
    own: dict[str, Any] = {}
    thinks = variables.get("enable_thinking")
    if thinks is not None and "enable_thinking" not in source:
        # Granite's and DeepSeek's name, and Seed-OSS's.
        own["thinking"] = thinks
        if not thinks:
            own["thinking_budget"] = 0
    if "xml_tools" in source and not variables.get("python_tools"):
        # SmolLM3's name.
        own["xml_tools"] = variables.get("tools")
    own |= variables
    effort = variables.get("reasoning_effort", "none" if thinks is False else None)
    if CHANNELS.sign in source and isinstance(effort, str):
        own["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
    return own


def reads_thinking_switch(source: str) -> bool:
    return _THINKING_SWITCH.search(source) is not None
