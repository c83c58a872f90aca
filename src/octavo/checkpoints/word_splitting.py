"""How the byte-level tokenizers of each family cut a text into words, and the merges that apply within each."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LETTERS, _DIGIT, _THREE_DIGITS = r"\p{L}+", r"\p{N}", r"\p{N}{1,3}"
# A combining mark stays with its letter.
_MARKED_LETTERS, _UNMARKED_SYMBOLS = r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+"
# Three digits at a time, counted from the right.
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

# Each pattern cuts the pieces that the one before it left.
GPT2_WORDS = (rf"'s|'t|'re|'ve|'m|'ll|'d| ?{_LETTERS}| ?{_DIGIT}+|{_SYMBOLS}|\s+(?!\S)|\s+",)
STARCODER_WORDS = (_DIGIT, *GPT2_WORDS)
LLAMA3_WORDS = (rf"{_CONTRACTION}|{_WORD_START}{_LETTERS}|{_THREE_DIGITS}|{_SYMBOLS}[\r\n]*|{_SPACES}",)
QWEN2_WORDS = (rf"{_CONTRACTION}|{_WORD_START}{_LETTERS}|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}",)
QWEN3_5_WORDS = (rf"{_CONTRACTION}|{_WORD_START}{_MARKED_LETTERS}|{_DIGIT}|{_UNMARKED_SYMBOLS}[\r\n]*|{_SPACES}",)
TEKKEN_WORDS = (rf"{_CASED_WORD}|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)
TEKKEN_THOUSANDS_WORDS = (rf"{_CASED_WORD}|{_THOUSANDS}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)
GPT4O_WORDS = (rf"(?:{_CASED_WORD}){_CONTRACTION}?|{_THREE_DIGITS}|{_SYMBOLS}[\r\n/]*|{_SPACES}",)
DEEPSEEK_CODER_WORDS = (r"[\r\n]", rf"\s?{_LETTERS}", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
BYTE_CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


def byte_level_words(patterns: Sequence[str], add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def ranked_merges(ranked: Iterable[str], known: Container[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the two neighbours that make the best token. So do these merges."""
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]
