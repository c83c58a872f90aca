"""`octavo chat`. Answers go to standard output, and everything else to standard error."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import io
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from octavo.cli.engine_flags import add_engine_flags, engine_keywords
from octavo.errors import GenerationError, InvalidRequestError
from octavo.inputs import ChatMessage
from octavo.outputs import RequestOutput

if TYPE_CHECKING:
    from octavo.llm import LLM

SUMMARY = "Chat with a model in the terminal."

# A model's text must not be able to send commands to the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="A system message to open the conversation.")
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    keywords = engine_keywords(options)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    from octavo.llm import LLM

    with LLM(**keywords, chat_template=options.chat_template) as llm:
        conversation = _Conversation(llm, options.system_prompt)
        for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
            if line.strip():
                conversation.answer(line.rstrip("\r\n"))


class _Conversation:
    def __init__(self, llm: LLM, system_prompt: str | None) -> None:
        self._llm = llm
        self._params = dataclasses.replace(llm.get_default_sampling_params(), max_tokens=None)
        self._opening: list[ChatMessage] = []
        if system_prompt is not None:
            self._opening.append({"role": "system", "content": system_prompt})
        # Questions and answers in turn.
        self._history: list[ChatMessage] = []
        # This validates and runs nothing. A model with no chat template is refused before the user types.
        llm.stream([*self._opening, {"role": "user", "content": ""}], self._params).close()

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        outputs = self._start(question)
        if outputs is None:
            _note("That message is too long for the model's context, and was left out. Try a shorter one.")
            return
        parts, note = [], None
        hidden = _CONTROL_CHARACTERS if sys.stdout.isatty() else {}
        try:
            with closing(outputs):
                for output in outputs:
                    completion = output.outputs[0]
                    parts.append(completion.text)
                    print(completion.text.translate(hidden), end="", flush=True)
                    if completion.finish_reason == "length":
                        note = "The context is full, so the answer ends here."
        except KeyboardInterrupt:
            note = "Stopped."
        except GenerationError as error:
            note = f"The answer failed: {error}"
        print(flush=True)
        if note is not None:
            _note(note)
        self._history += [question, {"role": "assistant", "content": "".join(parts)}]

    def _start(self, question: ChatMessage) -> Generator[RequestOutput, None, None] | None:
        """Forgets old turns until the question fits. If it never does, forgets nothing and returns None."""
        kept = self._history
        while True:
            try:
                outputs = self._llm.stream([*self._opening, *kept, question], self._params)
                break
            except InvalidRequestError as error:
                if "maximum context length" not in str(error):
                    raise
                if not kept:
                    return None
                # The older half of the turns at once, so that the answer has room too.
                kept = kept[(len(kept) + 2) // 4 * 2 :]
        if forgotten := len(self._history) - len(kept):
            _note(f"The context is full, so the oldest {forgotten} messages are forgotten.")
        self._history = kept
        return outputs


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        # Gives `input` its line editing and history, where the platform has them.
        importlib.import_module("readline")
    _note("Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            _note("Ctrl-D leaves.", opening="\n")
        except EOFError:
            print(file=sys.stderr)
            return


def _note(text: str, opening: str = "") -> None:
    print(f"{opening}[{text}]", file=sys.stderr, flush=True)
