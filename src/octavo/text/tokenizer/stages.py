"""What a tokenizer's normaliser and pre-tokeniser can delete, which decides whether a text may be read in pieces."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import tokenizers

# SentencePiece's conversions write these. Any other pattern could delete a stretch of any length.
_SPACE_PATTERNS = (" {2,}", " +", r"\s+", r"\s{2,}")


def reads_locally(backend: tokenizers.Tokenizer) -> bool:
    """Whether its tokens depend only on the text near them, apart from unknown words and swallowed whitespace."""
    return all(pattern is None or pattern in _SPACE_PATTERNS for pattern in _deleting_patterns(backend))


def swallows_space(backend: tokenizers.Tokenizer) -> bool:
    return (
        any(_deleting_patterns(backend))
        or any(step["type"] == "Strip" for step in _steps(backend.normalizer))
        or any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values())
    )


def _deleting_patterns(backend: tokenizers.Tokenizer) -> list[str | None]:
    # An inverted split keeps what matches, which is how some vocabularies write their words.
    return [
        step["pattern"].get("Regex")
        for step in (*_steps(backend.normalizer), *_steps(backend.pre_tokenizer))
        if step["type"] == "Replace" or (step.get("behavior") == "Removed" and not step.get("invert"))
    ]


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    """The steps of a normaliser or a pre-tokeniser, as tokenizer.json has them."""
    if stage is not None:
        state = stage if isinstance(stage, dict) else json.loads(stage.__getstate__())
        yield state
        for step in state.get("normalizers") or state.get("pretokenizers") or ():
            yield from _steps(step)
