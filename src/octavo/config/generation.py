"""What generation_config.json says of end tokens and of default sampling."""

from __future__ import annotations

from typing import Any

from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError, InvalidRequestError
from octavo.sampling_params import SamplingParams

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def end_token_ids(source: ModelSource, vocabulary_size: int) -> frozenset[int]:
    found: set[int] = set()
    for values in (source.config, source.generation_config):
        entry = values.get("eos_token_id")
        # Some configs hold -1, or an id that the model cannot produce.
        candidates = entry if isinstance(entry, list) else [entry]
        found.update(token for token in candidates if isinstance(token, int) and 0 <= token < vocabulary_size)
    return frozenset(found)


def default_sampling(source: ModelSource) -> dict[str, Any]:
    stored = source.generation_config
    defaults = {ours: stored[theirs] for theirs, ours in _SAMPLING_NAMES.items() if stored.get(theirs) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise CheckpointError(f"In the generation_config.json of {source.name}, {error}") from None
    return defaults
