"""Sends conversations of many shapes to each chat template in a folder, and reports lost text and refusals.

    python benchmarks/chat_templates.py FOLDER [--skip PATTERN ...] [--random COUNT]

A shape is written as one word for each message: S is a system message, D a developer's, U the user's, A the
assistant's and T a tool's result. After the letter, `p` gives the text in parts, `e` makes it empty, `r` adds reasoning
and each `c` adds a call. `N` is a role that no template knows.
"""

import argparse
import itertools
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from octavo.errors import InvalidRequestError
from octavo.text.templates.chat_template import ChatTemplate

SHAPES = (
    *("U", "S U", "S U A U", "Up Ap Up", "Sp U", "Sp Up Ap Up", "D U", "S D U", "S S U", "S", "S U N U"),
    *("U S", "S U S", "Sp Up Sp", "S U A S U", "S U S A U", "U A D U", "U U", "U A A U", "A U", "S A U", "U Ae U"),
    *("U Aec T", "S U Aec T", "S U Ac T", "S U Aec Tp", "S U Aec Te", "S U Aec T A U", "S U Ac T A U"),
    *("S U Aecc T T", "S U Acc T T", "S U Accc T T T A U", "S U Aec T Aec T", "S U Ac T Ac T A U Ac T"),
    *("S U Aec T U", "S U Acc T T Up A U", "S U Aec T S", "S U S Ac T S Ac T U", "S U A Aec T", "U T", "U Aec U"),
    *("S U Aerc T", "S U Arc T", "S U Arcc T T Arc T", "S U Ar U", "S U Arc T Ar U Arc T"),
)
_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool", "N": "narrator"}
_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


class Conversation:
    """Each text is a word of its own."""

    def __init__(self, shape: str, has_tools: bool) -> None:
        self._numbers = itertools.count()
        # For each message, the words that the prompt must hold.
        self.words: list[list[str]] = []
        self.messages: list[dict[str, Any]] = []
        self._unanswered: list[str] = []
        codes = shape.split()
        for index, code in enumerate(codes):
            # Reasoning is old once an answer has ended, or someone else than a tool has spoken.
            rest = codes[index:]
            is_current = all(other[0] == "T" or "c" in other for other in rest[:-1]) and rest[-1][0] in "AT"
            self._add(code, is_current)
        self.tool_words = [self._word() for _ in range(3)] if has_tools else []
        self.tools = [_tool(f"function_{index}", word) for index, word in enumerate(self.tool_words)] or None

    def _word(self) -> str:
        return f"word{next(self._numbers)}end"

    def _add(self, code: str, keeps_reasoning: bool) -> None:
        words = [] if "e" in code else [self._word() for _ in range(1 + 2 * ("p" in code))]
        content = [{"type": "text", "text": word} for word in words] if "p" in code else "".join(words)
        message: dict[str, Any] = {"role": _ROLES[code[0]], "content": content}
        if "r" in code:
            message["reasoning_content"] = self._word()
            words += [message["reasoning_content"]] * keeps_reasoning
        if "c" in code:
            self._unanswered = []
        for index in range(code.count("c")):
            words.append(self._word())
            self._unanswered.append(f"call_{words[-1][4:-3]}")
            function = {"name": f"function_{index}", "arguments": json.dumps({"query": words[-1]})}
            message.setdefault("tool_calls", []).append({"id": self._unanswered[-1], "function": function})
        if code[0] == "T":
            message["tool_call_id"] = self._unanswered.pop(0) if self._unanswered else "call_unknown"
        self.messages.append(message)
        self.words.append(words)

    def fault(self, prompt: str) -> str | None:
        shown = re.findall(r"word\d+end", prompt)
        if lost := [word for words in (*self.words, self.tool_words) for word in words if word not in shown]:
            return f"loses {', '.join(lost)}"
        # The opening system messages stand where the template puts them: Mistral Nemo's is in the last user's turn.
        turns = itertools.dropwhile(lambda turn: turn[0]["role"] in ("system", "developer"), self._turns())
        end = -1
        for _, words in turns:
            if min(map(shown.index, words), default=end + 1) < end:
                return f"moves {', '.join(words)} ahead of earlier text"
            end = max([end, *map(shown.index, words)])
        for message in self.messages:
            parts = [part["text"] for part in message["content"] if isinstance(part, dict)]
            if parts != sorted(parts, key=shown.index):
                return f"reorders {', '.join(parts)}"
        return (
            "prints a list of parts"
            if re.search(r"""["']text["']: ["']word""", prompt) and "'type'" in prompt
            else None
        )

    def _turns(self) -> Iterator[tuple[dict[str, Any], list[str]]]:
        """Calls that were made together count as one turn with their results, since each may be paired with its own."""
        turns: list[tuple[dict[str, Any], list[str]]] = []
        for message, words in zip(self.messages, self.words, strict=True):
            if turns and message["role"] == "tool" and len(turns[-1][0].get("tool_calls", ())) > 1:
                turns[-1][1].extend(words)
            else:
                turns.append((message, list(words)))
        return iter(turns)


def _tool(name: str, description: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def random_shapes(count: int) -> list[str]:
    steps = (
        "S",
        "Sp",
        "D",
        "U",
        "U",
        "Up",
        "A",
        "Ar",
        "Ae",
        "Ap",
        "Aec T",
        "Ac T",
        "Arc Tp",
        "Acc T T",
        "Ac",
        "T",
        "N",
    )
    generator = random.Random(0)
    return [" ".join(generator.choices(steps, k=generator.randint(1, 7))) for _ in range(count)]


def faults(source: str, shapes: list[str] | tuple[str, ...] = SHAPES) -> Iterator[str]:
    template = ChatTemplate({"default": source}, _SPECIAL_TOKENS)
    for shape, has_tools in itertools.product(shapes, (False, True)):
        conversation = Conversation(shape, has_tools)
        try:
            fault = conversation.fault(template.render(conversation.messages, tools=conversation.tools))
        except InvalidRequestError as error:
            fault = f"refuses: {error}"
        if fault:
            yield f"{shape}{', with tools' * has_tools}: {fault}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="files that are not for chat")
    parser.add_argument("--random", type=int, default=0, metavar="COUNT", help="seeded shapes to add to the usual")
    options = parser.parse_args()
    shapes = [*SHAPES, *random_shapes(options.random)]
    paths = [path for path in sorted(options.folder.glob("*.jinja")) if not any(map(path.match, options.skip))]
    failed = 0
    for path in paths:
        if found := list(faults(path.read_text(encoding="utf-8"), shapes)):
            failed += 1
            print(f"{path.name}: {len(found)} faults", *found[:3], sep="\n  ")
    print(f"{len(paths) - failed} of {len(paths)} templates show all of {2 * len(shapes)} conversations.")
    return 1 if failed or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
