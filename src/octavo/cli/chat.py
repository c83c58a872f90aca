"""`octavo chat`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator
from contextlib import closing

from octavo.cli.client import Client, ClientOptions
from octavo.cli.command_line import Options, UsageError
from octavo.cli.terminal import Command, Piece, converse, note, show
from octavo.config.arguments import EngineArgs, option
from octavo.errors import InvalidRequestError
from octavo.inputs import ChatMessage
from octavo.outputs import RequestOutput

# Starts an answer, or raises InvalidRequestError at once.
_Ask = Callable[[list[ChatMessage]], Generator[Piece, None, None]]


@dataclasses.dataclass
class _ChatOptions:
    system_prompt: str | None = option(None, "A system message to open the conversation.")
    quick: str | None = option(None, "Answer this one message, and leave.", aliases=("-q",))
    chat_template: str | None = option(None, "With MODEL: a Jinja template or its file, in place of the model's.")


SUMMARY = "Chat in the terminal: with a running server, or with MODEL in this process."
GROUPS = {"chat": _ChatOptions, "server, without MODEL": ClientOptions, "engine, with MODEL": EngineArgs}
COMMON_FLAGS = ("system_prompt", "quick", "url", "model_name", "api_key", "max_model_len", "quantization", "device")


def run(options: Options) -> None:
    own = options.build(_ChatOptions)
    opening: list[ChatMessage] = []
    if own.system_prompt is not None:
        opening.append({"role": "system", "content": own.system_prompt})
    if "model" in options.values:
        for name in options.given(ClientOptions):
            raise UsageError(
                f"--{name.replace('_', '-')} is for a running server, but MODEL runs in this process. "
                "To choose one of a server's models, use --model-name."
            )
        _chat_here(options.build(EngineArgs), own, opening)
        return
    for name in (*options.given(EngineArgs), *options.values.keys() & {"chat_template"}):
        raise UsageError(f"--{name.replace('_', '-')} needs a MODEL to run in this process. A server has its own.")
    client = Client(options.build(ClientOptions))
    _Conversation(lambda messages: client.stream("/chat/completions", {"messages": messages}), opening).run(own.quick)


def _chat_here(arguments: EngineArgs, own: _ChatOptions, opening: list[ChatMessage]) -> None:
    from octavo.entrypoints.llm import LLM

    with LLM(**vars(arguments), chat_template=own.chat_template) as llm:
        params = dataclasses.replace(llm.get_default_sampling_params(), max_tokens=None)
        # This validates and runs nothing. A model with no chat template is refused before the user types.
        llm.stream([*opening, {"role": "user", "content": ""}], params).close()
        _Conversation(lambda messages: _pieces(llm.stream(messages, params)), opening).run(own.quick)


def _pieces(outputs: Generator[RequestOutput, None, None]) -> Generator[Piece, None, None]:
    with closing(outputs):
        for output in outputs:
            yield Piece(output.outputs[0].text, output.outputs[0].finish_reason)


class _Conversation:
    def __init__(self, ask: _Ask, opening: list[ChatMessage]) -> None:
        self._ask = ask
        self._opening = opening
        # Questions and answers in turn.
        self._history: list[ChatMessage] = []

    def run(self, quick: str | None) -> None:
        converse(self.answer, quick, {"/clear": Command("forgets the conversation", self._clear)})

    def _clear(self) -> None:
        self._history = []
        note("The conversation is forgotten.")

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        reply = show(self._start(question), cut_note="The length limit is reached, so the answer ends here.")
        self._history += [question, {"role": "assistant", "content": reply}]

    def _start(self, question: ChatMessage) -> Generator[Piece, None, None]:
        """Forgets old turns until the question fits. If it never does, forgets nothing."""
        kept = self._history
        while True:
            try:
                pieces = self._ask([*self._opening, *kept, question])
                break
            except InvalidRequestError as error:
                if "maximum context length" not in str(error):
                    raise
                if not kept:
                    raise InvalidRequestError("The message is too long for the model's context. Shorten it.") from None
                # The older half of the turns at once, so that the answer has room too.
                kept = kept[(len(kept) + 2) // 4 * 2 :]
        if forgotten := len(self._history) - len(kept):
            note(f"The context is full, so the oldest {forgotten} messages are forgotten.")
        self._history = kept
        return pieces
