"""Keeps a control token that a message spells out from becoming that token.

Before a template runs, a mark goes inside each such spelling. The marks are then taken out of the prompt, and their
offsets tell the tokenizer which spellings to read as ordinary text.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import islice
from string import ascii_letters, digits
from typing import Any

from octavo.errors import InvalidRequestError
from octavo.text.templates.messages import Content, Message, is_system
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.literals import Spellings, marked_at

_MAX_SPELLINGS = 2**18
_TAG = re.compile(r"[<\[].+[>\]]")
# The names of the tags in which models write reasoning and calls. None of them starts another speaker's turn.
_REPLY_TAG = re.compile(
    r"think|thought|reason|call|invoke|function|param|arg|python|tool.sep|dsml|<.channel>|<channel", re.IGNORECASE
)
_RESULT_TAG = re.compile(r"respons|result|output", re.IGNORECASE)
_CONTROL_TAG = re.compile(f"[|｜]|{_REPLY_TAG.pattern}|{_RESULT_TAG.pattern}", re.IGNORECASE)
_OPENS_REASONING = re.compile(r"<[\w:|]*think>|\[THINK\]|<\|channel>")
_CLOSES_REASONING = re.compile(r"</[\w:|]*think>|\[/THINK\]|<channel\|>")
# A word that a template deletes from a message, such as SmolLM3's switch /think.
_DELETED = re.compile(r"""replace\(["']([^"'\\]{2,})["'], *["']{2}\)""")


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
        # Templates cut a reply at these, even where they are no tokens.
        reasoning = {*_OPENS_REASONING.findall(templates), *_CLOSES_REASONING.findall(templates)}
        of_other_turns = {token for token in tokens if _RESULT_TAG.search(token) or not _REPLY_TAG.search(token)}
        self._all = Spellings(tokens | reasoning)
        self._of_other_turns = Spellings(of_other_turns)
        self._outside_reasoning = Spellings(of_other_turns | reasoning)
        self._deleted = Spellings(_DELETED.findall(templates))

    def mark(self, messages: list[Message], *others: Any) -> list[Any]:
        """Marked copies of a conversation from `read_messages`, and of other JSON data that the prompt will hold."""
        count = 0

        def with_marks(text: str, matches: Iterable[re.Match[str]]) -> str:
            nonlocal count
            cuts = [match.start() + 1 for match in islice(matches, _MAX_SPELLINGS + 1)]
            if (count := count + len(cuts)) > _MAX_SPELLINGS:
                raise InvalidRequestError(
                    f"`messages` spell out more than {_MAX_SPELLINGS:,} control tokens. Shorten them.", "messages"
                )
            return marked_at(text, cuts)

        def marked(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(marked, value))
            if isinstance(value, dict):
                return {marked(key): marked(item) for key, item in value.items()}
            return with_marks(value, self._all.find(value)) if isinstance(value, str) else value

        def marked_text(text: str, message: Message) -> str:
            # A reply holds the model's own tags, and a system message may teach them.
            if message["role"] == "assistant":
                end = 0 if message.get("reasoning") else _reasoning_end(text)
                thought, answer = text[:end], text[end:]
                thought = with_marks(thought, self._of_other_turns.find(thought))
                return thought + with_marks(answer, self._outside_reasoning.find(answer))
            text = with_marks(text, filter(_is_within_word, self._deleted.find(text)))
            return with_marks(text, (self._of_other_turns if is_system(message) else self._all).find(text))

        def marked_content(message: Message) -> Content:
            if isinstance(content := message["content"], str):
                return marked_text(content, message)
            parts = [p if p["type"] == "image" else {**p, "text": marked_text(p["text"], message)} for p in content]
            for part in parts[:-1]:
                # A template may join two parts, each of which holds half of a spelling.
                if part["type"] == "text" and (words := part["text"].rstrip()):
                    part["text"] = marked_at(part["text"], [len(words)])
            return parts

        conversation = [
            marked({**message, "content": ""}) | {"content": marked_content(message)} for message in messages
        ]
        return [conversation, *map(marked, others)]


def _is_within_word(match: re.Match[str]) -> bool:
    text, (start, end) = match.string, match.span()
    return text[end : end + 1].isalnum() or text[start - 1 : start] in tuple(ascii_letters + digits + "_<|/")


def _reasoning_end(reply: str) -> int:
    """Where the block of reasoning at a reply's start ends. Tags after that are something that it talks about."""
    closing = _CLOSES_REASONING.search(reply)
    if _OPENS_REASONING.match(reply.lstrip()):
        return closing.end() if closing else len(reply)
    if closing is None or _OPENS_REASONING.search(reply, 0, closing.start()):
        return 0
    # The prompt may have opened the block. Then its end is not quoted, and does not stand within a sentence.
    is_mention = reply[closing.start() - 1 : closing.start()] in tuple(" `'\"(") and not reply.startswith(
        "\n", closing.end()
    )
    return 0 if is_mention else closing.end()
