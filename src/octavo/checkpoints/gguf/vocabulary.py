"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from octavo.checkpoints import word_splitting
from octavo.checkpoints.gguf.end_tokens import CONTROL_ENDS, certain_ends
from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.checkpoints.gguf.keys import require_values
from octavo.config.settings import EmbeddedTokenizer
from octavo.errors import CheckpointError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_NO_NORMALIZERS = {
    f"tokenizer.ggml.{key}": [False]
    for key in ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")
}
_USE_ORIGINAL = "To run it, pass --tokenizer with the name or the folder of the original model."
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class _ByteLevelKind:
    words: Sequence[str]
    # A word that is in the vocabulary is one token, whatever the merges would make of it.
    prefers_whole_words: bool = False
    composes_unicode: bool = False
    # For files that do not say.
    adds_bos: bool = False


# By `tokenizer.ggml.pre`.
_BYTE_LEVEL_KINDS = {
    name: kind
    for names, kind in {
        "gpt-2 phi-2": _ByteLevelKind(word_splitting.GPT2_WORDS),
        "mpt olmo": _ByteLevelKind(word_splitting.GPT2_WORDS, composes_unicode=True),
        "smollm starcoder refact command-r": _ByteLevelKind(word_splitting.STARCODER_WORDS),
        "llama-bpe llama3 llama-v3": _ByteLevelKind(
            word_splitting.LLAMA3_WORDS, prefers_whole_words=True, adds_bos=True
        ),
        "smaug-bpe dbrx": _ByteLevelKind(word_splitting.LLAMA3_WORDS),
        "qwen2 deepseek-r1-qwen": _ByteLevelKind(word_splitting.QWEN2_WORDS, composes_unicode=True),
        "tekken": _ByteLevelKind(word_splitting.TEKKEN_WORDS, prefers_whole_words=True, adds_bos=True),
        "gpt-4o": _ByteLevelKind(word_splitting.GPT4O_WORDS),
        "deepseek-coder": _ByteLevelKind(word_splitting.DEEPSEEK_CODER_WORDS),
    }.items()
    for name in names.split()
}


def read_tokenizer(metadata: Metadata) -> EmbeddedTokenizer:
    family = metadata.get("tokenizer.ggml.model", str, "none")
    if family not in ("gpt2", "llama"):
        raise _unsupported(metadata, "tokenizer.ggml.model", ["gpt2", "llama"])
    schemes = ["never", "first", "always"] if family == "llama" else ["never"]
    require_values(metadata, {**_NO_NORMALIZERS, _PREPEND_SCHEME: schemes}, _USE_ORIGINAL)
    tokens, types = _tokens(metadata)
    if not tokens:
        raise damaged(metadata.file, "tokenizer.ggml.tokens is missing or empty")
    named = {
        name: tokens[token_id]
        for name, key in _NAMED_TOKENS.items()
        if (token_id := _token_id(metadata, key)) is not None
    }
    # The fillers that pad the list to the embedding's size are no text.
    count = len(tokens)
    while count and types[count - 1] == _UNUSED and tokens[count - 1] not in named.values():
        count -= 1
    ids = dict(zip(tokens, range(count), strict=False))

    if family == "llama":
        backend, adds_bos = _sentencepiece(metadata, ids, types, named.get("unk_token")), True
    else:
        kind = _BYTE_LEVEL_KINDS.get(metadata.get("tokenizer.ggml.pre", str, ""))
        if kind is None:
            raise _unsupported(metadata, "tokenizer.ggml.pre", sorted(_BYTE_LEVEL_KINDS))
        backend, adds_bos = _byte_level(metadata, ids, kind), kind.adds_bos
    # The file does not say that Phi-3's markers swallow the white space after them. llama.cpp goes by name too.
    names = f"{metadata.find('general.architecture', str)} {metadata.find('general.name', str)}".lower()
    strips = family == "llama" and ("phi3" in names or "phi-3" in names)
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in _PHI3_UNSTRIPPED,
            )
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    settings: dict[str, Any] = {
        **named,
        "add_bos_token": metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and "bos_token" in named,
        "add_eos_token": metadata.get("tokenizer.ggml.add_eos_token", bool, False),
        "chat_template": _chat_templates(metadata),
    }
    return EmbeddedTokenizer(backend, settings)


def read_end_token_ids(metadata: Metadata) -> list[int]:
    tokens, types = _tokens(metadata)
    ends = certain_ends(tokens) | CONTROL_ENDS
    by_text = (index for index, kind in enumerate(types) if kind == _CONTROL and tokens[index] in ends)
    return sorted({*_declared_ends(metadata), *by_text})


def _declared_ends(metadata: Metadata) -> set[int]:
    token_ids = {token_id for key in _END_KEYS if (token_id := _token_id(metadata, key)) is not None}
    # Ollama lists them all.
    return token_ids.union(metadata.get_list("tokenizer.ggml.eos_token_ids", int, []))


def _tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """Each token and its type, with the end tokens as control tokens."""
    tokens = metadata.get_list("tokenizer.ggml.tokens", str, [])
    types = _for_each_token(metadata, "token_type", len(tokens), _NORMAL)
    ends, declared = certain_ends(tokens), _declared_ends(metadata)
    for index, token in enumerate(tokens):
        if token in ends or (index in declared and types[index] == _USER_DEFINED):
            types[index] = _CONTROL
    return tokens, types


def _for_each_token(metadata: Metadata, key: str, count: int, default: float) -> list[Any]:
    values = metadata.get_list(f"tokenizer.ggml.{key}", type(default), [default] * count)
    if len(values) < count:
        raise damaged(metadata.file, f"tokenizer.ggml.{key} has {len(values):,} entries for {count:,} tokens")
    return values[:count]


def _token_id(metadata: Metadata, key: str) -> int | None:
    """As in llama.cpp, an id outside the vocabulary gives way to the default."""
    declared = metadata.find(f"tokenizer.ggml.{key}_token_id", int)
    default = _SENTENCEPIECE_IDS.get(key) if metadata.find("tokenizer.ggml.model", str) == "llama" else None
    count = len(metadata.get_list("tokenizer.ggml.tokens", str, [])) or sys.maxsize
    return next((token_id for token_id in (declared, default) if token_id is not None and 0 <= token_id < count), None)


def _byte_level(metadata: Metadata, ids: dict[str, int], kind: _ByteLevelKind) -> Tokenizer:
    merges = []
    for merge in metadata.get_list("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if left + right not in ids:
            raise damaged(metadata.file, f"its vocabulary lacks the result of the merge {merge!r}")
        merges.append((left, right))
    backend = _build(metadata, ids, merges, ignore_merges=kind.prefers_whole_words)
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, kind.composes_unicode):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = word_splitting.byte_level_words(kind.words)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Metadata, ids: dict[str, int], types: list[int], unknown: str | None) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the token with the best score. So do these merges."""
    scores = _for_each_token(metadata, "scores", len(types), 0.0)
    ranked = sorted((token for token in ids if types[ids[token]] == _NORMAL), key=lambda token: -scores[ids[token]])
    merges = [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = _build(metadata, ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    before: list[Any] = [normalizers.NFC()] if metadata.get("tokenizer.ggml.normalizer.nfc", bool, False) else []
    before.append(normalizers.Replace(" ", "▁"))
    after = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = metadata.find(_PREPEND_SCHEME, str)
    # Ollama's files do not say that Gemma has no such space.
    is_gemma = metadata.get("general.architecture", str, "").startswith("gemma")
    if scheme != "never" and metadata.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma):
        if scheme is None:
            before.append(normalizers.Prepend("▁"))
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        after.append(decoders.Strip(content=" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend


def _build(metadata: Metadata, ids: dict[str, int], merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # The library raises nothing more exact.
        raise damaged(metadata.file, f"its merges do not fit its vocabulary ({error})") from None


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.find("tokenizer.chat_template", str)
    names = metadata.get_list("tokenizer.chat_templates", str, [])
    others = {name: metadata.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return {"default": default, **others} if default and others else default or others or None


def _unsupported(metadata: Metadata, key: str, supported: Sequence[str]) -> CheckpointError:
    found = repr(metadata.values[key]) if key in metadata.values else "missing"
    return CheckpointError(
        f"Octavo cannot build the tokenizer of {metadata.file}: {key} is {found}, and not one of "
        f"{', '.join(supported)}. {_USE_ORIGINAL}"
    )
