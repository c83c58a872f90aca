"""Reads a folder's tokenizer as Transformers 5 does, and for the common classes without importing it."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

from octavo.checkpoints.damage import download_again
from octavo.checkpoints.word_splitting import QWEN2_WORDS, QWEN3_5_WORDS, byte_level_words
from octavo.errors import CheckpointError
from octavo.text.tokenizer.encoder_stages import ENCODER_TOKENS, has_usual_model, set_encoder_stages
from octavo.text.tokenizer.tekken import TEKKEN_FILE, read_tekken

_END_OF_TEXT = "<|endoftext|>"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PLAIN_CLASS = "TokenizersBackend"
# For each model type that is imitated here: the class to use if the files declare none.
_DEFAULT_CLASSES: dict[str | None, str] = {
    **dict.fromkeys((None, "llama", "idefics3", "gpt_oss", "lfm2", "lfm2_moe", "lfm3", "smollm3"), _PLAIN_CLASS),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _PLAIN_CLASS),
    **dict.fromkeys(("qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    "qwen3_5_text": "Qwen3_5Tokenizer",
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("bert", "nomic_bert"), "BertTokenizer"),
    "xlm-roberta": "XLMRobertaTokenizer",
}
# For these, Transformers distrusts the declared class.
_FORCED_CLASSES: dict[str | None, str] = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mixtral", "mistral3", "ministral3", "phi3", "smolvlm"), _PLAIN_CLASS),
    **dict.fromkeys(("granite", "granitemoe", "glm4_moe", "modernbert"), _PLAIN_CLASS),
}
_PROBE = " It's  12345 cafe\u0301s,\n\tÉTÉ 日本語 🦜 "


def read_settings(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. {download_again(path)}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} must hold a JSON object. {download_again(path)}")
    return settings


def read_tokenizer(folder: Path, trust_remote_code: bool = False) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer in a folder, and its settings in the shape of tokenizer_config.json."""
    path = folder / "tokenizer.json"
    settings = read_settings(folder / "tokenizer_config.json")
    if has_only_tekken(folder):
        backend, own = read_tekken(folder / TEKKEN_FILE, read_settings(folder / TEKKEN_FILE))
        return backend, {**own, "chat_template": settings.get("chat_template")}
    if not path.is_file():
        return _borrow_from_transformers(folder, settings, trust_remote_code)
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more exact.
        raise CheckpointError(f"Cannot read {path}: {error}. {download_again(path)}") from error
    if "added_tokens_decoder" not in settings:
        settings.update(read_settings(folder / "special_tokens_map.json"))
    class_name = _imitated_class(backend, settings, read_settings(folder / "config.json"))
    if class_name is None:
        return _borrow_from_transformers(folder, settings, trust_remote_code)
    # The file's post-processor alone decides on BOS and EOS.
    settings.pop("add_bos_token", None)
    settings.pop("add_eos_token", None)

    if class_name == _PLAIN_CLASS:
        return backend, settings
    # A new object, because added tokens are matched in the form that the normaliser had when they were added.
    rebuilt = tokenizers.Tokenizer(backend.model)
    if class_name in ENCODER_TOKENS:
        if backend.normalizer is not None:
            rebuilt.normalizer = backend.normalizer
        settings = {**set_encoder_stages(class_name, rebuilt, settings), **settings}
    else:
        settings = {**_STAGES[class_name](rebuilt, settings), **settings}
        if backend.post_processor is not None:
            rebuilt.post_processor = backend.post_processor
    rebuilt.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return rebuilt, settings


def has_only_tekken(folder: Path) -> bool:
    return (folder / TEKKEN_FILE).is_file() and not (folder / "tokenizer.json").is_file()


def load_with_transformers(folder: Path, trust_remote_code: bool = False, **options: Any) -> Any:
    from transformers import AutoTokenizer

    remedy = "Add a tokenizer.json, or name a model that has the same tokenizer with `tokenizer`."
    if (folder / "tokenizer.json").is_file():
        remedy = "Name a model that has the same tokenizer with `tokenizer`."
    if not trust_remote_code and "auto_map" in read_settings(folder / "tokenizer_config.json"):
        remedy = "It has code of its own. If you trust that code, pass --trust-remote-code."
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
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


def _borrow_from_transformers(
    folder: Path, settings: dict[str, Any], trust_remote_code: bool
) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    loaded = load_with_transformers(folder, trust_remote_code)
    # Encoding first also turns off any padding and truncation in the backend.
    expected = loaded.encode(_PROBE)
    if loaded.backend_tokenizer.encode(_PROBE).ids != expected:
        raise CheckpointError(
            f"The tokenizer in {folder}, a {type(loaded).__name__}, changes texts or ids in Python, which Octavo "
            "cannot run. Name a model that has the same tokenizer as a plain tokenizer.json with `tokenizer`."
        )
    # It has already applied the other settings.
    kept = {name: settings.get(name) for name in ("chat_template", "split_special_tokens")}
    return loaded.backend_tokenizer, {**kept, **loaded.special_tokens_map}


def _content(entry: object) -> str | None:
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else None


def _added_token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True, normalized=False)
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})


def _imitated_class(backend: tokenizers.Tokenizer, settings: dict[str, Any], config: dict[str, Any]) -> str | None:
    """The class that AutoTokenizer would choose. None wherever only Transformers can tell what it would do."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str | None):
        return None
    code = settings.get("auto_map")
    if (code.get("AutoTokenizer") if isinstance(code, dict) else code) or settings.get("fix_mistral_regex"):
        return None
    if model_type not in _FORCED_CLASSES and model_type not in _DEFAULT_CLASSES:
        return None
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = str(_FORCED_CLASSES.get(model_type) or declared or _DEFAULT_CLASSES[model_type]).removesuffix("Fast")
    if name in ("PreTrainedTokenizer", _PLAIN_CLASS):
        return _PLAIN_CLASS
    if name == "LlamaTokenizer" and isinstance(backend.decoder, decoders.ByteLevel):
        return _PLAIN_CLASS
    if name in ENCODER_TOKENS:
        return name if has_usual_model(name, backend, named_special_tokens(settings)) else None
    # The other classes build a BPE of their own from the file's vocabulary, and this module keeps the file's.
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or model.ignore_merges:
        return None
    needs_byte_tokens = name in ("LlamaTokenizer", "GemmaTokenizer")
    return name if name in _STAGES and model.byte_fallback == needs_byte_tokens else None


def _set_gpt2_stages(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT)


def _set_qwen_stages(words: Sequence[str], backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = byte_level_words(words, bool(settings.get("add_prefix_space")))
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


def _set_gemma_stages(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}


# These classes keep the file's vocabulary and replace the stages around it.
# Each function sets those stages, and gives the class's default special tokens.
_STAGES: dict[str, Callable[[tokenizers.Tokenizer, dict[str, Any]], dict[str, str]]] = {
    "GPT2Tokenizer": _set_gpt2_stages,
    "Qwen2Tokenizer": partial(_set_qwen_stages, QWEN2_WORDS),
    "Qwen3_5Tokenizer": partial(_set_qwen_stages, QWEN3_5_WORDS),
    "LlamaTokenizer": _set_llama_stages,
    "GemmaTokenizer": _set_gemma_stages,
}
