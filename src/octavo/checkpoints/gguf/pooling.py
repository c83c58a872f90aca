"""How a GGUF model's states become an embedding."""

from __future__ import annotations

from typing import Any

from octavo.checkpoints.gguf.keys import Keys, require_values
from octavo.checkpoints.sentence_files import SentenceFiles, SentenceModule

# Of `pooling_type`. llama.cpp saves a type that is not set as -1, without the sign.
_LAST_TOKEN, _NO_POOLING = 3, (0, 2**32 - 1)
_MODE_FLAGS = {1: "pooling_mode_mean_tokens", 2: "pooling_mode_cls_token", _LAST_TOKEN: "pooling_mode_lasttoken"}
_POOLING = SentenceModule("Pooling", "pooling")


class _StatedPooling(SentenceFiles):
    """The files of sentence-transformers that would say the same as the keys."""

    def __init__(self, pooling_type: int, normalizes: bool) -> None:
        self._flags = {flag: number == pooling_type for number, flag in _MODE_FLAGS.items()}
        self.modules = [SentenceModule("Transformer", ""), _POOLING, *[SentenceModule("Normalize", "")] * normalizes]

    def settings(self, file: str) -> dict[str, Any]:
        return self._flags if file == _POOLING.config_file else {}

    def require(self, file: str) -> None:
        pass


def is_embedding_decoder(keys: Keys) -> bool:
    remedy = "That pools a decoder by its last token. To generate text, pass --runner generate."
    require_values(keys.metadata, {f"{keys.prefix}.pooling_type": [_LAST_TOKEN, *_NO_POOLING]}, remedy)
    return bool(keys.peek("pooling_type") == _LAST_TOKEN)


def read_encoder_pooling(keys: Keys) -> SentenceFiles | None:
    """None if the file does not say. Only Ollama's files say whether to normalise, and llama.cpp's server does."""
    pooling_type = keys.get("pooling_type", int, 0)
    if pooling_type in _NO_POOLING:
        return None
    if pooling_type not in _MODE_FLAGS:
        raise keys.refusal("pooling_type", "1 (the mean), 2 (the first token) and 3 (the last token)")
    return _StatedPooling(pooling_type, keys.get("normalize_embeddings", bool, True))
