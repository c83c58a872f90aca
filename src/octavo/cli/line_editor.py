"""Reads messages from a terminal, with editing and history. A paste stays one message."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output


def typed_messages(commands: Collection[str]) -> Iterator[str]:
    """Until Ctrl-D. The history is kept in memory only, since it holds what the user wrote."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            print("[/bye or Ctrl-D leaves.]", file=sys.stderr, flush=True)
        except EOFError:
            return
