"""Reads a folder's tokenizer as Transformers 5 does, without the cost of importing it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from octavo.checkpoints.word_splitting import QWEN2_WORDS, byte_level_words
from octavo.errors import CheckpointError

_END_OF_TEXT = "<|endoftext|>"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Repair it or download it again.") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair it or download it again.")
    return settings


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer in a folder, and its settings in the shape of tokenizer_config.json."""
    path = folder / "tokenizer.json"
    settings = read_settings(folder / "tokenizer_config.json")
    if not path.is_file():
        converted = load_with_transformers(folder)
        # It has already applied the settings, so only the names of its special tokens are left to pass on.
        kept = {"chat_template": settings.get("chat_template"), **converted.special_tokens_map}
        return converted.backend_tokenizer, kept
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more exact.
        raise CheckpointError(f"Cannot read {path}: {error}. Repair it or download it again.") from error
    if "added_tokens_decoder" not in settings:
        settings.update(read_settings(folder / "special_tokens_map.json"))
    # The file's post-processor alone decides on BOS and EOS.
    settings.pop("add_bos_token", None)
    settings.pop("add_eos_token", None)

    model_type = read_settings(folder / "config.json").get("model_type")
    set_stages = _stages_of_class(backend, settings.get("tokenizer_class") or "", model_type)
    if set_stages is None:
        return backend, settings
    # A new object, because added tokens are matched in the form that the normaliser had when they were added.
    rebuilt = tokenizers.Tokenizer(backend.model)
    settings = {**set_stages(rebuilt, settings), **settings}
    if backend.post_processor is not None:
        rebuilt.post_processor = backend.post_processor
    rebuilt.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return rebuilt, settings


def load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    remedy = "Add a tokenizer.json, or name a model that has the same tokenizer with `tokenizer`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class fails in a way of its own.
        raise CheckpointError(f"Cannot load a tokenizer from {folder}. {remedy} Cause: {error}") from error
    # With no vocabulary file, some classes quietly make a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(f"{folder} holds no tokenizer that Octavo can run. {remedy}")
    return tokenizer


def named_special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `{"bos_token": "<s>"}`. Chat templates see these as variables."""
    entries = {name: entry for name, entry in settings.items() if name.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        entries.update(settings["extra_special_tokens"])
    return {name: text for name, entry in entries.items() if (text := _content(entry))}


def add_declared_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Add the tokens that the settings declare and the tokenizer lacks, or holds with other flags."""
    named = named_special_tokens(settings)
    declared = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    tokens = [_added_token(entry) for _, entry in declared]
    for token in tokens:
        if token.content in named.values():
            token.special = True
    backend.add_tokens(tokens)

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    entries = [settings.get(name, text) for name, text in named.items()]
    entries += extra if isinstance(extra, list) else []
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([_added_token(entry) for entry in entries if _content(entry) not in present])


def _content(entry: object) -> str | None:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else None


def _added_token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True, normalized=False)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})


def _stages_of_class(
    backend: tokenizers.Tokenizer, declared_class: str, model_type: str | None
) -> Callable[[tokenizers.Tokenizer, dict[str, Any]], dict[str, str]] | None:
    """Some tokenizer classes keep the file's vocabulary and replace the stages around it.

    The function returned sets those stages, and gives the class's default special tokens.
    """
    name = "Qwen2Tokenizer" if model_type == "qwen2" else declared_class.removesuffix("Fast")
    if name == "Qwen2Tokenizer":
        return _set_qwen2_stages
    # For other model types, Transformers distrusts these two names and follows the file.
    if name == "GPT2Tokenizer" and model_type in (None, "llama", "gpt2"):
        return _set_gpt2_stages
    has_byte_tokens = getattr(backend.model, "byte_fallback", False)
    if name == "LlamaTokenizer" and model_type in (None, "llama") and has_byte_tokens:
        return _set_llama_stages
    return None


def _set_gpt2_stages(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)


def _set_qwen2_stages(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = byte_level_words(QWEN2_WORDS, bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)


def _set_llama_stages(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if settings.get("add_prefix_space") is not False:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(content=" ", left=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(replacement="▁", prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)
    return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
