"""Chooses a chat template for a library that renders its own prompts."""

from __future__ import annotations

from typing import Any

__all__ = ["resolve_chat_template"]


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: list[dict[str, Any]] | None, *, model_config: object = None
) -> str | None:
    """The text of the template that a Transformers tokenizer would use, or None if it has none.

    Args:
        chat_template: A template, or the name of one of the tokenizer's, to use in place of its default.
        model_config: Not needed: `get_tokenizer` has given the tokenizer all of the model's templates.
    """
    if chat_template is None and not tokenizer.chat_template:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools))
