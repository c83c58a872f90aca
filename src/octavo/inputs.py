"""The forms in which a prompt may be given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict


class _PromptOptions(TypedDict, total=False):
    # Only prompts with the same salt share cached prefixes.
    cache_salt: str
    # {"image": ...}: a PIL image, an array, a tensor, or a list with one for each placeholder in the prompt.
    multi_modal_data: Mapping[str, Any]
    # Settings of the image processor, such as max_pixels.
    mm_processor_kwargs: Mapping[str, Any]


class TextPrompt(_PromptOptions):
    """Text, which the model's tokenizer encodes."""

    prompt: str


class _TokenIds(_PromptOptions):
    prompt_token_ids: list[int]


class TokensPrompt(_TokenIds, total=False):
    """Token ids, used as they are. `prompt`, if given, is only reported back in the output."""

    prompt: str


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt

# One turn of a conversation in OpenAI's form: {"role": "user", "content": "Hello"}.
ChatMessage: TypeAlias = Mapping[str, Any]
