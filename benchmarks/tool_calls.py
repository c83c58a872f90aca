"""Renders calls with awkward values through each chat template in a folder, and reads them back.

    python benchmarks/tool_calls.py FOLDER [--skip PATTERN ...]

A call must parse to the same name and arguments at every split of the stream, render again to the same prompt, and be
admitted by the grammar of a forced call, both when the format's tags are tokens and when they are text. A reply that
is cut off must render too.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers

from octavo.errors import DeadEndError, InvalidRequestError
from octavo.sampling.grammar import Grammar, GrammarCompiler
from octavo.text.parsers.call_formats import CALL_FORMATS
from octavo.text.parsers.reasoning_formats import REASONING_PARSERS
from octavo.text.reply_plan import ParserChoice, ReplyPlan
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.templates.control_tokens import ControlTokens
from octavo.text.tokenizer import Tokenizer
from octavo.text.tokenizer.literals import ChatPrompt, LiteralEncoder

Call = tuple[str, dict[str, Any]]

PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": -9},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "limit": {"type": ["integer", "null"]},
        "level": {"$ref": "#/$defs/level"},
        "day": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}},
        "anything": {},
    },
    "$defs": {
        "level": {"enum": ["1", "true", 2]},
        "item": {"type": "object", "properties": {"id": {"type": "string"}, "on": {"type": ["boolean", "null"]}}},
    },
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}
    for name, parameters in (("look_up", PARAMETERS), ("look", {"type": "object", "properties": {}}))
]
CASES: dict[str, dict[str, Any]] = {
    "no arguments": {},
    "scalars": {"count": -7, "ratio": 5.0, "flag": True, "note": None, "limit": None, "level": 2, "day": "2024-02-29"},
    "other scalars": {"ratio": 1e-07, "flag": False, "limit": 10**20, "level": "true", "anything": 5},
    "strings like values": {"text": "None", "note": "007", "level": "1"},
    "a string of JSON": {"text": '{"a": [1, true]}', "note": "[1]"},
    "empty strings": {"text": "", "note": " "},
    "whitespace": {"text": "\n\n  if a:\n\tb \n", "note": " é 日本 🦜\n"},
    "quotes": {"text": """it's "so" (a, b) } ]"""},
    "backslashes": {"text": "C:\\new\\d\\"},
    "tags": {"text": "a <b>c</b> <tool_call> </think> </parameter> or </arg_value>x <parameter=flag> <"},
    "nesting": {"items": [{"id": 'a"b', "on": True}, {"on": None}, {}], "anything": {"k": [[], 1.5, "x y"]}},
}
THOUGHT, TEXT, END = "It takes a <tool>.", "One moment.", "<|end_of_reply|>"
_QUESTION = {"role": "user", "content": "Look it up."}
_TAG = re.compile(r'</?[^<>\s="]+>|<\|"\|>|\[/?[A-Z_]+\]|｜DSML｜')


class Vocabulary:
    """A token for each byte, and for each of `tags`."""

    def __init__(self, tags: Iterable[str]) -> None:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([END, *sorted(tags)])
        self.tokenizer = Tokenizer(backend, {})
        self.end_id = len(alphabet)
        self.compiler = GrammarCompiler(self.tokenizer.to_json, backend.get_vocab_size(), [self.end_id], token_ms=1e4)

    def admits(self, grammar: Grammar, reply: ChatPrompt) -> bool:
        grammar = grammar.copy()
        try:
            for token_id in [*LiteralEncoder(self.tokenizer).encode(reply, False), self.end_id]:
                if not grammar.allowed_bits()[token_id // 32] >> token_id % 32 & 1:
                    return False
                grammar.accept(token_id)
        except DeadEndError:
            return False
        return True


@cache
def vocabularies() -> dict[str, Vocabulary]:
    tags = set(_TAG.findall(repr([CALL_FORMATS, REASONING_PARSERS])))
    # DeepSeek's token is a part of its tags.
    tags = {tag for tag in tags if "DSML" not in tag} | {"｜DSML｜"}
    return {"text": Vocabulary([]), "tokens": Vocabulary(tags)}


def read(plan: ReplyPlan, pieces: Sequence[str]) -> tuple[str, str, list[tuple[str, str]]]:
    """The reasoning, the content and the calls, as a client joins them."""
    parser, reasoning, content = plan.new_parser(), "", ""
    assert parser is not None
    calls: dict[int, tuple[str, str]] = {}
    for number, piece in enumerate(pieces, 1):
        parsed = parser.feed(piece, is_last=number == len(pieces))
        reasoning, content = reasoning + parsed.reasoning, content + parsed.content
        for call in parsed.tool_calls:
            name, arguments = calls.get(call.index, (call.name or "", ""))
            calls[call.index] = name, arguments + call.arguments
    return reasoning, content, list(calls.values())


class Model:
    """What a template says that its model writes."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
        self.choice = ParserChoice.detect(self.template, vocabulary.tokenizer)
        self._vocabulary = vocabulary
        self._mark = ControlTokens(vocabulary.tokenizer, [source]).mark
        self._prompt = self._render([], True)
        answer = {"role": "assistant", "content": TEXT}
        self._ending = self._render([answer], False).rpartition(TEXT)[2]
        self._end_tag = _TAG.findall(self._render([answer, _QUESTION], False).rpartition(TEXT)[2])[:1]

    def _render(self, messages: list[dict[str, Any]], opens_reply: bool) -> str:
        options: dict[str, Any] = {"tools": TOOLS, "variables": {"enable_thinking": True}, "mark": self._mark}
        return self.template.render([_QUESTION, *messages], add_generation_prompt=opens_reply, **options)

    def turn(self, reasoning: str, content: str, calls: Sequence[tuple[str, str]]) -> tuple[str, ChatPrompt]:
        """A prompt, and the reply to it without its end token."""
        whole = self._render([_message(reasoning, content, calls)], False)
        # Some templates open a reply otherwise than they write an earlier one.
        differences = (index for index, pair in enumerate(zip(self._prompt, whole, strict=False)) if pair[0] != pair[1])
        shared = next(differences, len(self._prompt))
        prompt = re.sub(r"<[^>]*\Z", "", whole[:shared])
        reply = whole[len(prompt) :].removesuffix(self._ending)
        for token in (*self._end_tag, *CALL_FORMATS[self.choice.tool_format or "hermes"].end_tokens):
            reply = reply.rstrip().removesuffix(token)
        return prompt, ChatPrompt.from_marked(reply.rstrip())

    def faults(self, splits_everywhere: bool = True) -> Iterator[str]:
        cases: dict[str, list[Call]] = {name: [("look_up", arguments)] for name, arguments in CASES.items()}
        # A Harmony reply ends with its call, and Llama's templates take one call a message.
        if self.choice.tool_format not in ("openai", "llama3_json"):
            cases["several calls"] = [("look_up", {"count": 1}), ("look", {}), ("look_up", {"text": "b"})]
        thought = THOUGHT if self._shows_reasoning() else ""
        grammars: dict[str, Grammar] = {}
        for name, calls in cases.items():
            prompt, reply = self.turn(thought, "", [(name, json.dumps(values)) for name, values in calls])
            forced = self.choice.plan(prompt, TOOLS, "required")
            for plan in (self.choice.plan(prompt, TOOLS), forced):
                whole = read(plan, [reply.text])
                cuts = range(len(reply.text)) if splits_everywhere and plan is not forced else ()
                splits = [[*reply.text, ""], *([reply.text[:cut], reply.text[cut:]] for cut in cuts)]
                if _canonical(whole) != _canonical((thought, "", [(n, json.dumps(values)) for n, values in calls])):
                    yield f"{name}: {reply.text!r} reads as {whole}"
                elif any(read(plan, pieces) != whole for pieces in splits):
                    yield f"{name}: reads otherwise in pieces"
                elif plan is not forced and self.turn(*whole)[1] != reply:
                    yield f"{name}: renders otherwise the next time"
                else:
                    continue
                break
            else:
                assert forced.structured_outputs is not None
                if prompt not in grammars:
                    grammars[prompt] = self._vocabulary.compiler.compile(forced.structured_outputs, forced.reasoning)
                if not self._vocabulary.admits(grammars[prompt], reply):
                    yield f"{name}: the grammar refuses {reply.text!r}"
        yield from self._cut_faults(thought)

    def _cut_faults(self, thought: str) -> Iterator[str]:
        """The conversation must be able to go on after a reply that the length limit has cut off."""
        prompt, reply = self.turn(thought, "", [("look_up", '{"text": "a b", "count": 12}')])
        for length in range(0, len(reply.text), 13):
            message = _message(*read(self.choice.plan(prompt, TOOLS), [reply.text[:length]]))
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "No"} for call in message["tool_calls"]]
            try:
                self._render([message, *(results or [_QUESTION])], True)
            except InvalidRequestError as error:
                yield f"cut to {reply.text[:length]!r}: {error}"

    def _shows_reasoning(self) -> bool:
        prompt, reply = self.turn(THOUGHT, "", [("look", "{}")])
        tags = self.choice.reasoning_format
        return tags is not None and tags.end in reply.text.partition(THOUGHT)[2] and tags.start in prompt + reply.text


def _message(reasoning: str, content: str, calls: Sequence[tuple[str, str]]) -> dict[str, Any]:
    listed = [{"id": f"call0000{n}", "function": {"name": c[0], "arguments": c[1]}} for n, c in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed, "reasoning": reasoning or None}


def _canonical(reply: tuple[str, str, list[tuple[str, str]]]) -> str:
    """As text, in which 5 and 5.0 differ, and so do 1 and true."""
    try:
        return json.dumps([*reply[:2], [(name, json.loads(text)) for name, text in reply[2]]], sort_keys=True)
    except ValueError:
        return "invalid JSON"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the templates, as *.jinja")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PATTERN", help="files that are not for chat")
    options = parser.parse_args()
    paths = [path for path in sorted(options.folder.glob("*.jinja")) if not any(map(path.match, options.skip))]
    formats: Counter[str] = Counter()
    failed = 0
    for path in paths:
        models = {kind: Model(path.read_text(encoding="utf-8"), words) for kind, words in vocabularies().items()}
        choice = models["text"].choice
        reasoning = choice.reasoning_format.start if choice.reasoning_format else "-"
        print(f"{path.stem}: {choice.tool_format or '-'}, {reasoning}", flush=True)
        if choice.tool_format:
            formats[choice.tool_format] += 1
            try:
                found = [
                    f"({kind}) {fault}" for kind, model in models.items() for fault in model.faults(kind == "text")
                ]
            except InvalidRequestError as error:
                found = [f"refuses: {error}"]
            failed += bool(found)
            print(*(f"  {fault}\n" for fault in found[:4]), sep="", end="")
    detected = formats.total()
    print(f"{detected} of {len(paths)} templates have one of {len(formats)} formats, and {detected - failed} pass.")
    return 1 if failed or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
