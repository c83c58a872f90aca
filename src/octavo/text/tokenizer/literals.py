"""Tokenises a chat's prompt, in which some spellings of added tokens are to be read as text."""

from __future__ import annotations

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import tokenizers

from octavo.text.tokenizer import Tokenizer

# Digits pass unchanged through a template's filters. The first is not repeated, so two marks cannot overlap.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(15))
# Other threads get the GIL between two searches.
_SEARCHED_AT_ONCE = 2**18


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    # Ascending. A token whose spelling has one of these offsets inside it is read as text.
    literal_offsets: Sequence[int] = ()

    @classmethod
    def from_marked(cls, marked: str) -> ChatPrompt:
        pieces = marked.split(MARK)
        return cls("".join(pieces), list(accumulate(map(len, pieces[:-1]))))


class Spellings:
    def __init__(self, tokens: Iterable[str]) -> None:
        ordered = sorted(set(tokens))
        self._pattern = re.compile(_as_tree(ordered) if ordered else "(?!)")
        self._longest = max(map(len, ordered), default=0)

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """As a tokenizer finds them: from the left, and the longest first."""
        position = 0
        while position < len(text):
            end = position + _SEARCHED_AT_ONCE
            match = self._pattern.search(text, position, end + self._longest)
            if match and match.start() < end:
                yield match
                end = match.end()
            position = end


def _as_tree(ordered: list[str]) -> str:
    """A plain alternation would try each of Gemma's 6,000 tokens at every `<`."""
    branches = [
        re.escape(first) + _as_tree([token[1:] for token in group]) if first else ""
        for first, group in groupby(ordered, lambda token: token[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"


def marked_at(text: str, cuts: list[int]) -> str:
    return MARK.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


class LiteralEncoder:
    """Tokenises a prompt in which some spellings of added tokens are text.

    It shares the tokenizer's vocabulary and stages, but knows each added token only with a mark in front of it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        original = tokenizer.backend
        added = {
            token.content: (token_id, token)
            for token_id, token in original.get_added_tokens_decoder().items()
            if not (token.special and original.encode_special_tokens)
        }
        backend = tokenizers.Tokenizer(original.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(original, stage) is not None:
                setattr(backend, stage, getattr(original, stage))
        backend.add_tokens(
            [
                tokenizers.AddedToken(MARK + text, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for text, (_, token) in added.items()
            ]
        )
        self._original_ids = {backend.token_to_id(MARK + text): [token_id] for text, (token_id, _) in added.items()}
        self._spellings = Spellings(added)
        self._marked = Tokenizer(backend, {})
        self._original = tokenizer

    def encode(self, prompt: ChatPrompt, add_special_tokens: bool) -> list[int]:
        text, offsets, model = prompt.text, prompt.literal_offsets, self._original.backend.model
        cuts, literals = [], set()
        for match in self._spellings.find(text):
            if bisect_right(offsets, match.start()) < bisect_right(offsets, match.end() - 1):
                literals.add(match[0])
            else:
                cuts.append(match.start())
        replacements = dict(self._original_ids)
        for literal in literals:
            # A Unigram vocabulary holds its control tokens as ordinary pieces too.
            if (token_id := model.token_to_id(literal)) is not None:
                replacements[token_id] = [
                    piece.id for half in (literal[0], literal[1:]) for piece in model.tokenize(half)
                ]
        marked = marked_at(text, cuts)
        token_ids = [new for old in self._marked.encode(marked, False) for new in replacements.get(old, (old,))]
        return self._original.framed(token_ids) if add_special_tokens else token_ids
