"""The prompts with which code models fill in the text between a prefix and a suffix."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.text.tokenizer import Tokenizer

# They end the filling, and often are no end tokens of a chat.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<repo_name>", "<reponame>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<｜end▁of▁sentence｜>"),
)


@dataclass(frozen=True)
class FimFormat:
    before_prefix: str
    before_suffix: str
    # Empty where the suffix comes first, and the model simply continues the prefix.
    before_middle: str = ""

    def write(self, prefix: str, suffix: str) -> str:
        if not self.before_middle:
            return f"{self.before_suffix}{suffix}{self.before_prefix}{prefix}"
        return f"{self.before_prefix}{prefix}{self.before_suffix}{suffix}{self.before_middle}"

    @property
    def tokens(self) -> set[str]:
        return {self.before_prefix, self.before_suffix, self.before_middle} - {""}

    def end_token_ids(self, tokenizer: Tokenizer) -> list[int]:
        ends = self.tokens.union(_ENDS)
        return [token_id for token_id, token in tokenizer.added_tokens.items() if token in ends]


_FORMATS = (
    # Qwen, CodeGemma and Granite 4.
    FimFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    # StarCoder and Granite 3, and SantaCoder.
    FimFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    FimFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    # DeepSeek.
    FimFormat("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    # Codestral.
    FimFormat("[PREFIX]", "[SUFFIX]"),
)


def find_fim_format(tokenizer: Tokenizer) -> FimFormat | None:
    added = set(tokenizer.added_tokens.values())
    return next((form for form in _FORMATS if form.tokens <= added), None)
