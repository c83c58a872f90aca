"""Keeps a control token that a message spells out from becoming that token.

Before a template runs, a mark goes inside each such spelling. The marks are then taken out of the prompt, and their
offsets tell the tokenizer which spellings to read as ordinary text.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import tokenizers

from octavo.errors import InvalidRequestError
from octavo.text.messages import Message
from octavo.text.tokenizer import Tokenizer

# Digits pass unchanged through a template's filters. The first is not repeated, so two marks cannot overlap.
MARK = "9" + "".join(secrets.choice("012345678") for _ in range(15))
_MAX_SPELLINGS = 2**18
# Other threads get the GIL between two searches.
_SEARCHED_AT_ONCE = 2**18
_TAG = re.compile(r"[<\[].+[>\]]")
# The names of the tags in which models write reasoning and calls. None of them starts another speaker's turn.
_REPLY_TAG = re.compile(r"think|thought|reason|call|invoke|function|param|arg|python|tool.sep|dsml", re.IGNORECASE)
_RESULT_TAG = re.compile(r"respons|result|output", re.IGNORECASE)
_CONTROL_TAG = re.compile(f"[|｜]|{_REPLY_TAG.pattern}|{_RESULT_TAG.pattern}", re.IGNORECASE)


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    # Ascending. A token whose spelling has one of these offsets inside it is read as text.
    literal_offsets: Sequence[int] = ()

    @classmethod
    def from_marked(cls, marked: str) -> ChatPrompt:
        pieces = marked.split(MARK)
        return cls("".join(pieces), list(accumulate(map(len, pieces[:-1]))))


class _Spellings:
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


class ControlTokens:
    """The tokens that give a prompt its structure."""

    def __init__(self, tokenizer: Tokenizer, template_sources: Iterable[str]) -> None:
        # Not all are flagged as special: DeepSeek's turns and Qwen's tool results are not. Gemma's HTML tags are text.
        templates = "".join(template_sources)
        tokens = {
            token
            for token_id, token in tokenizer.added_tokens.items()
            if (token_id in tokenizer.special_token_ids and len(token.strip()) > 1)
            or (_TAG.search(token) and (token in templates or _CONTROL_TAG.search(token)))
        }
        self._all = _Spellings(tokens)
        self._of_other_turns = _Spellings(t for t in tokens if _RESULT_TAG.search(t) or not _REPLY_TAG.search(t))

    def mark(self, messages: list[Message], *others: Any) -> list[Any]:
        """Marked copies of a conversation from `read_messages`, and of other JSON data that the prompt will hold."""
        count = 0

        def marked(value: Any, spellings: _Spellings = self._all) -> Any:
            nonlocal count
            if isinstance(value, list):
                return [marked(item, spellings) for item in value]
            if isinstance(value, dict):
                return {marked(key): marked(item, spellings) for key, item in value.items()}
            if not isinstance(value, str):
                return value
            cuts = [0]
            for match in spellings.find(value):
                cuts.append(match.start() + 1)
                if (count := count + 1) > _MAX_SPELLINGS:
                    raise InvalidRequestError(
                        f"`messages` spell out more than {_MAX_SPELLINGS:,} control tokens. Shorten them.", "messages"
                    )
            return MARK.join(value[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True))

        def marked_field(role: str, name: str, value: Any) -> Any:
            # A reply holds the model's own tags, and a system message may teach them.
            keeps_tags = role in ("assistant", "system", "developer") and name.startswith(("content", "reasoning"))
            spellings = self._of_other_turns if keeps_tags else self._all
            if name != "content" or isinstance(value, str):
                return marked(value, spellings)
            parts = [part if part["type"] == "image" else marked(part, spellings) for part in value]
            for part in parts[:-1]:
                # A template may join two parts, each of which holds half of a spelling.
                if part["type"] == "text" and (words := part["text"].rstrip()):
                    part["text"] = words + MARK + part["text"][len(words) :]
            return parts

        conversation = [
            {name: marked_field(message["role"], name, value) for name, value in message.items()}
            for message in messages
        ]
        return [conversation, *map(marked, others)]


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
        self._spellings = _Spellings(added)
        self._marked = Tokenizer(backend, {})
        self._original = tokenizer

    def encode(self, prompt: ChatPrompt, add_special_tokens: bool) -> list[int]:
        text, offsets, model = prompt.text, prompt.literal_offsets, self._original.backend.model
        cuts, literals = [0], set()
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
        marked = MARK.join(text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True))
        token_ids = [new for old in self._marked.encode(marked, False) for new in replacements.get(old, (old,))]
        return self._original.framed(token_ids) if add_special_tokens else token_ids
