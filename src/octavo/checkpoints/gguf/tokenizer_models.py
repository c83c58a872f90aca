"""Each `tokenizer.ggml.model` as a tokenizer of the `tokenizers` library, before tokens are added to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from octavo.checkpoints import word_splitting
from octavo.checkpoints.gguf.header import Metadata, damaged
from octavo.checkpoints.gguf.keys import require_values
from octavo.checkpoints.gguf.tokens import NORMAL, Tokens, for_each_token
from octavo.errors import CheckpointError

_PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_CASE_KEYS = ("tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents")
_COLLAPSES_SPACES = "tokenizer.ggml.remove_extra_whitespaces"
_NEUTRAL: dict[str, Sequence[Any]] = {
    _PREPEND_SCHEME: ["never"],
    **{key: [False] for key in (*_CASE_KEYS, _COLLAPSES_SPACES)},
}
_USE_ORIGINAL = "To run it, pass --tokenizer with the name or the folder of the original model."
# Their tokenizers prefer whole words, but share a `tokenizer.ggml.pre` with others that do not.
_WHOLE_WORD_ARCHITECTURES = ("smollm3", "gpt-oss")


class BareTokenizer(NamedTuple):
    backend: Tokenizer
    # For files that do not say.
    adds_bos: bool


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
        "gpt-2 phi-2 roberta-bpe": _ByteLevelKind(word_splitting.GPT2_WORDS),
        "mpt olmo modern-bert": _ByteLevelKind(word_splitting.GPT2_WORDS, composes_unicode=True),
        "smollm starcoder refact command-r": _ByteLevelKind(word_splitting.STARCODER_WORDS),
        "llama-bpe llama3 llama-v3 lfm2": _ByteLevelKind(
            word_splitting.LLAMA3_WORDS, prefers_whole_words=True, adds_bos=True
        ),
        "smaug-bpe dbrx chatglm-bpe": _ByteLevelKind(word_splitting.LLAMA3_WORDS),
        "glm4 glm5": _ByteLevelKind(word_splitting.LLAMA3_WORDS, prefers_whole_words=True),
        "qwen2 deepseek-r1-qwen": _ByteLevelKind(word_splitting.QWEN2_WORDS, composes_unicode=True),
        "qwen35": _ByteLevelKind(word_splitting.QWEN3_5_WORDS, composes_unicode=True),
        "tekken-num3": _ByteLevelKind(word_splitting.TEKKEN_THOUSANDS_WORDS, prefers_whole_words=True, adds_bos=True),
        "tekken pixtral": _ByteLevelKind(word_splitting.TEKKEN_WORDS, prefers_whole_words=True, adds_bos=True),
        "gpt-4o": _ByteLevelKind(word_splitting.GPT4O_WORDS),
        "deepseek-coder": _ByteLevelKind(word_splitting.DEEPSEEK_CODER_WORDS),
    }.items()
    for name in names.split()
}


def build_tokenizer(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    build = _MODELS.get(metadata.get("tokenizer.ggml.model", str, "none"))
    if build is None:
        raise _unsupported(metadata, "tokenizer.ggml.model", list(_MODELS))
    if not tokens.texts:
        raise damaged(metadata.file, "tokenizer.ggml.tokens is missing or empty")
    return build(metadata, tokens)


def _byte_level(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    _refuse_other_stages(metadata)
    kind = _BYTE_LEVEL_KINDS.get(metadata.get("tokenizer.ggml.pre", str, ""))
    if kind is None:
        raise _unsupported(metadata, "tokenizer.ggml.pre", sorted(_BYTE_LEVEL_KINDS))
    whole_words = kind.prefers_whole_words or metadata.find("general.architecture", str) in _WHOLE_WORD_ARCHITECTURES
    backend = _bpe(metadata, tokens, _stated_merges(metadata, tokens), ignore_merges=whole_words)
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, kind.composes_unicode):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = word_splitting.byte_level_words(kind.words)
    backend.decoder = decoders.ByteLevel()
    return BareTokenizer(backend, kind.adds_bos)


def _sentencepiece(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    ids, scores = tokens.ids, for_each_token(metadata, "scores", len(tokens.texts), 0.0)
    ranked = sorted((text for text in ids if tokens.types[ids[text]] == NORMAL), key=lambda text: -scores[ids[text]])
    return _with_byte_tokens(metadata, tokens, word_splitting.ranked_merges(ranked, ids))


def _gemma4(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    return _with_byte_tokens(metadata, tokens, _stated_merges(metadata, tokens))


def _with_byte_tokens(metadata: Metadata, tokens: Tokens, merges: list[tuple[str, str]]) -> BareTokenizer:
    """SentencePiece's way: merges apply to the whole text, and a character that no token holds becomes its bytes."""
    _refuse_other_stages(metadata, {_PREPEND_SCHEME: ["never", "first", "always"]})
    unknown = tokens.named.get("unk_token")
    backend = _bpe(metadata, tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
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
    return BareTokenizer(backend, adds_bos=True)


def _wordpiece(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    _refuse_other_stages(metadata, {key: [True, False] for key in _CASE_KEYS})
    unknown = tokens.texts[tokens.require_id("unk_token")]
    backend = Tokenizer(models.WordPiece(tokens.ids, unk_token=unknown))
    lowers_case, strips_accents = (metadata.find(key, bool) for key in _CASE_KEYS)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowers_case is not False, strip_accents=strips_accents)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return BareTokenizer(backend, adds_bos=True)


def _unigram(metadata: Metadata, tokens: Tokens) -> BareTokenizer:
    """With the stages that Transformers gives XLM-RoBERTa, which drop runs of white space whatever the file says."""
    _refuse_other_stages(metadata, {_COLLAPSES_SPACES: [True, False]})
    scores = for_each_token(metadata, "scores", len(tokens.texts), 0.0)
    pieces = [(text, scores[token_id]) for token_id, text in enumerate(tokens.texts[: tokens.count])]
    backend = Tokenizer(models.Unigram(pieces, tokens.require_id("unk_token")))
    if table := metadata.get_list("tokenizer.ggml.precompiled_charsmap", int, []):
        try:
            backend.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in table))
        except Exception as error:  # The library raises nothing more exact.
            raise damaged(metadata.file, f"tokenizer.ggml.precompiled_charsmap cannot be read ({error})") from None
    scheme = "always" if metadata.get("tokenizer.ggml.add_space_prefix", bool, False) else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(words), decoders.Metaspace(prepend_scheme=scheme)
    return BareTokenizer(backend, adds_bos=False)


_MODELS: dict[str, Callable[[Metadata, Tokens], BareTokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}


def _refuse_other_stages(metadata: Metadata, allowed: Mapping[str, Sequence[Any]] | None = None) -> None:
    require_values(metadata, {**_NEUTRAL, **(allowed or {})}, _USE_ORIGINAL)


def _stated_merges(metadata: Metadata, tokens: Tokens) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.get_list("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        if left + right not in tokens.ids:
            raise damaged(metadata.file, f"its vocabulary lacks the result of the merge {merge!r}")
        merges.append((left, right))
    return merges


def _bpe(metadata: Metadata, tokens: Tokens, merges: list[tuple[str, str]], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(tokens.ids, merges, **options))
    except Exception as error:  # The library raises nothing more exact.
        raise damaged(metadata.file, f"its merges do not fit its vocabulary ({error})") from None


def _unsupported(metadata: Metadata, key: str, supported: Sequence[str]) -> CheckpointError:
    found = repr(metadata.values[key]) if key in metadata.values else "missing"
    return CheckpointError(
        f"Octavo cannot build the tokenizer of {metadata.file}: {key} is {found}, and not one of "
        f"{', '.join(supported)}. {_USE_ORIGINAL}"
    )
