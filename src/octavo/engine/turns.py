"""Finds where a conversation's later prompts, and other conversations, are likely to leave a prompt.

A model with recurrent states, or with few windows, can take a prefix from the cache only where it was kept on purpose.
The places are read from the prompt's control tokens, so it does not matter who rendered the template.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from octavo.text.tokenizer import Tokenizer

_ROLES = "system|developer|user|assistant|model|tool|ipython|functions"
# A token that the role follows, as in <|im_start|>user, or one that names it, as in <|user|>. A tool's result
# may start with any word, so the tags of calls and results are none.
_OPENER = re.compile(rf"(?!.*(?:call|response)).*(?:start|turn|{_ROLES})", re.IGNORECASE)
_HEADER = re.compile(rf"(?:<\W*|<[^<>]*>\s*)({_ROLES})\b(?!\s*<\W*tool_response)", re.IGNORECASE)
# Enough for the longest of those, even in single bytes.
_HEADER_TOKENS = 24
_MOST_OPENERS_READ = 4096
_OPENS_CALL = re.compile(r"[<\[](?!/).*call", re.IGNORECASE)


def find_call_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """A template writes a tool call anew from its arguments, often in another spelling than the model's."""
    return frozenset(token_id for token_id, token in tokenizer.added_tokens.items() if _OPENS_CALL.match(token))


class TurnFinder:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._openers = {token_id for token_id, token in tokenizer.added_tokens.items() if _OPENER.match(token)}

    def find_branch_points(self, token_ids: list[int]) -> tuple[int, ...]:
        """The end of the system message and the tools, the turn after the user's last message, and the last turn.

        Templates drop the reasoning of every reply since the user's last message, once there is another.
        """
        openers = [position for position, token_id in enumerate(token_ids) if token_id in self._openers]
        points = list(islice((start for start, role in self._read_turns(token_ids, openers) if role == "user"), 1))
        replies = []
        for start, role in self._read_turns(token_ids, reversed(openers)):
            if role == "user":
                break
            replies.append(start)
        return tuple(sorted({*points, *replies[:1], *replies[-1:]}))

    def _read_turns(self, token_ids: list[int], openers: Iterable[int]) -> Iterator[tuple[int, str]]:
        """Each turn's start and role. A tool's result in the guise of a user's message is no turn."""
        for start in islice(openers, _MOST_OPENERS_READ):
            header = b"".join(map(self._tokenizer.token_bytes, token_ids[start : start + _HEADER_TOKENS]))
            if match := _HEADER.match(header.decode(errors="replace")):
                yield start, match[1].lower()
