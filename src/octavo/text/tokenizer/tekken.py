"""Reads Mistral's own tokenizer file, which ranks strings of bytes as tiktoken does."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models

from octavo.checkpoints.damage import download_again
from octavo.checkpoints.word_splitting import BYTE_CHARACTERS, byte_level_words, ranked_merges
from octavo.errors import CheckpointError

TEKKEN_FILE = "tekken.json"
_NAMED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
# The first files do not list their special tokens.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_MOST_SPECIAL_TOKENS = 2**16


def read_tekken(path: Path, content: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and its settings in the shape of tokenizer_config.json."""
    try:
        config, special = content["config"], _special_tokens(content)
        pieces = _pieces(content["vocab"], config["default_vocab_size"] - len(special))
        ids = {text: token_id for token_id, text in enumerate(pieces, len(special))}
        merges = ranked_merges(pieces, ids)
        ids |= {text: token_id for token_id, text in enumerate(special)}
        if len(ids) != config["default_vocab_size"]:
            raise ValueError(f"it has {len(ids):,} different tokens, and states {config['default_vocab_size']:,}")
        backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        backend.pre_tokenizer = byte_level_words([config["pattern"]])
    except Exception as error:  # The library raises nothing more exact.
        problem = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"Cannot read {path}: {problem}. {download_again(path)}") from None
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in special])
    return backend, {"add_bos_token": True, **{name: text for name, text in _NAMED_TOKENS.items() if text in special}}


def _special_tokens(content: dict[str, Any]) -> list[str]:
    """They have the first ids."""
    count, listed = content["config"]["default_num_special_tokens"], content.get("special_tokens")
    texts = (
        {entry["rank"]: entry["token_str"] for entry in listed} if listed else dict(enumerate(_FIRST_SPECIAL_TOKENS))
    )
    if not max(texts) < count <= _MOST_SPECIAL_TOKENS:
        raise ValueError(f"its special tokens do not fit default_num_special_tokens, which is {count}")
    return [texts.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def _pieces(entries: list[dict[str, Any]], count: int) -> list[str]:
    """The file ranks more than the model uses."""
    if any(entry["rank"] != rank for rank, entry in enumerate(entries)):
        raise ValueError("its tokens are not in the order of their ranks")
    decoded = (base64.b64decode(entry["token_bytes"], validate=True) for entry in entries[:count])
    return [piece.decode("latin-1").translate(BYTE_CHARACTERS) for piece in decoded]
