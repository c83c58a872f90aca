"""Seeded requests that must be answered. Nearly all differ, so that a cache without a bound would grow."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random
from typing import Any

from tests.support.text import english_text
from tests.support.tiny_models import VOCABULARY_SIZE

COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
MODEL = "tiny"
ADAPTERS = ("red", "green", "blue")
# Holds the longest request even at a token a byte.
CONTEXT = 1024

_TEXT = english_text()
_SHARED_OPENINGS = [_TEXT[start : start + length] for start, length in ((0, 60), (900, 120), (2500, 200))]
_STOPS = ["e", " t", "on", "s ", "the", " a", "r", "ti", "of the"]


@dataclass(frozen=True)
class Question:
    path: str
    body: dict[str, Any]

    def streamed(self) -> Question:
        usage = {"stream_options": {"include_usage": True}} if self.path in (COMPLETIONS, CHAT) else {}
        return Question(self.path, {**self.body, "stream": True, **usage})


def make_question(random: Random, *, is_long: bool = False) -> Question:
    """One that `is_long` asks for many tokens, and gets them all."""
    path = random.choices([COMPLETIONS, CHAT, RESPONSES, MESSAGES], [4, 4, 1, 1])[0]
    body = {"model": random.choice(ADAPTERS) if random.random() < 0.2 else MODEL, **_sampling(random)}
    length = random.randint(60, 120) if is_long or random.random() < 0.05 else random.randint(1, 24)
    body["max_output_tokens" if path == RESPONSES else "max_tokens"] = length
    if is_long:
        body["ignore_eos"] = True
    elif random.random() < 0.15:
        body["structured_outputs"] = _constraint(random)
    elif random.random() < 0.25:
        body["stop_sequences" if path == MESSAGES else "stop"] = [*random.sample(_STOPS, 2), word(random)]
    if random.random() < 0.05:
        body["cache_salt"] = word(random)

    opening = random.choice(_SHARED_OPENINGS) if random.random() < 0.5 else ""
    user = {"role": "user", "content": _passage(random)}
    if path == RESPONSES:
        body |= {"instructions": opening or None, "input": user["content"]}
    elif path == MESSAGES:
        body |= {"system": opening or None, "messages": [user]}
    elif path == CHAT:
        body["messages"] = [{"role": "system", "content": opening}, user] if opening else [user]
        body |= _choice_fields(random, body) | _chat_fields(random, body)
    else:
        body |= _choice_fields(random, body) | _completion_fields(random, opening + user["content"])
    return Question(path, body)


def word(random: Random) -> str:
    return "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=8))


def _passage(random: Random) -> str:
    length = random.randint(200, 500) if random.random() < 0.1 else random.randint(1, 60)
    start = random.randrange(len(_TEXT) - length)
    return _TEXT[start : start + length] + random.choice(["", "", "é", "龘🦜", f" {word(random)}"]) + "?"


def _tokens(random: Random, count: int) -> list[int]:
    return random.choices(range(3, VOCABULARY_SIZE), k=count)


def _sampling(random: Random) -> dict[str, Any]:
    fields: dict[str, Any] = {"temperature": 0}
    options: dict[str, Any] = {
        "presence_penalty": random.uniform(-1, 2),
        "frequency_penalty": random.uniform(0, 2),
        "repetition_penalty": random.uniform(1, 1.5),
        "logit_bias": {str(token_id): random.uniform(-5, 5) for token_id in _tokens(random, 4)},
        "stop_token_ids": _tokens(random, 10),
    }
    if random.random() < 0.6:
        fields = {"temperature": random.uniform(0.3, 1), "seed": random.getrandbits(32)}
        options |= {"top_p": random.uniform(0.5, 1), "top_k": random.randint(2, 60), "min_p": random.uniform(0, 0.2)}
    return fields | {name: value for name, value in options.items() if random.random() < 0.15}


def _schema(random: Random) -> dict[str, Any]:
    properties = {word(random): {"type": "boolean"}, "kind": {"enum": [word(random), "龘"]}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _constraint(random: Random) -> dict[str, Any]:
    regex = rf"{word(random)[:3]}[0-9]{{2,9}}(yes|no)"
    return random.choice([{"json": _schema(random)}, {"regex": regex}, {"choice": [word(random), "🦜鬱"]}])


def _choice_fields(random: Random, body: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"return_token_ids": True, "request_id": word(random)}
    if body["temperature"] and random.random() < 0.25:
        fields["n"] = random.randint(2, 4)
        if random.random() < 0.1:
            fields["best_of"] = fields["n"] + 1
    if random.random() < 0.06:
        fields["prompt_logprobs"] = random.randint(0, 2)
    if random.random() < 0.03:
        fields["bad_words"] = ["the", word(random)]
    if random.random() < 0.02:
        fields[f"unknown_{word(random)}"] = 1
    return fields


def _chat_fields(random: Random, body: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if random.random() < 0.5:
        fields |= {"logprobs": True, "top_logprobs": random.randint(0, 5)}
    is_short = len(str(body["messages"])) < 200
    if is_short and not body.keys() & {"structured_outputs", "ignore_eos"} and random.random() < 0.1:
        tool = {"type": "function", "function": {"name": word(random), "parameters": _schema(random)}}
        fields |= {"tools": [tool], "tool_choice": "required", "max_tokens": 100}
    return fields


def _completion_fields(random: Random, text: str) -> dict[str, Any]:
    # Prompts that many share whole, and that end around the edge of a block.
    common_ids = list(range(100, 100 + random.choice([15, 16, 17, 33, 48])))
    prompts = [text, [text, _passage(random)], _tokens(random, random.randint(1, 300)), common_ids]
    fields: dict[str, Any] = {"prompt": random.choices(prompts, [16, 1, 1, 2])[0]}
    if random.random() < 0.5:
        fields["logprobs"] = random.randint(0, 5)
    if random.random() < 0.05:
        fields["echo"] = True
    return fields
