"""Seeded requests that must be refused, each with its status."""

from __future__ import annotations

import json
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.soak.questions import CHAT, COMPLETIONS, CONTEXT, MESSAGES, RESPONSES, make_question, word
from benchmarks.soak.wire import http_request
from tests.support.tiny_models import VOCABULARY_SIZE

# Below the defaults, so that a request past them is cheap to make.
MAX_BODY_BYTES = 200_000
MAX_JSON_VALUES = 20_000


@dataclass(frozen=True)
class Fault:
    name: str
    request: bytes
    status: int


def make_fault(random: Random, turn: int) -> Fault:
    """The kinds take turns, so that a short run has them all."""
    question, unique = make_question(random), word(random)
    if random.random() < 0.5:
        question = question.streamed()
    path, good = question.path, json.dumps(question.body).encode()
    hello = [{"role": "user", "content": unique}]

    def invalid(**fields: Any) -> tuple[str, Any]:
        return path, question.body | fields

    def completion(**fields: Any) -> tuple[str, Any]:
        return COMPLETIONS, {"prompt": unique, **fields}

    def chat(**fields: Any) -> tuple[str, Any]:
        return CHAT, {"messages": hello, **fields}

    deep_schema: dict[str, Any] = {"type": "null"}
    for _ in range(200):
        deep_schema = {"type": "array", "items": deep_schema}
    bodies = {
        "cut-off JSON": (path, good[: random.randrange(1, len(good))]),
        "random bytes": (path, b"\xff" + random.randbytes(200)),
        "no body": (path, b""),
        "a list for a body": (path, [unique]),
        "no fields": (path, {}),
        "deep JSON": (path, b'{"metadata":' + b"[" * 5000 + b"]" * 5000 + b"}"),
        "too many values": invalid(metadata=[[]] * MAX_JSON_VALUES),
        "a huge number": (path, good[:-1] + b',"top_k":' + b"9" * 5000 + b"}"),
        "a wrong type": invalid(temperature=unique),
        "NaN": invalid(temperature=float("nan")),
        "a value out of range": invalid(top_p=-random.random()),
        "a bias outside the vocabulary": invalid(logit_bias={"-1": 1}),
        "a stop token outside the vocabulary": invalid(stop_token_ids=[VOCABULARY_SIZE], min_tokens=1),
        "a broken regex": invalid(structured_outputs={"regex": f"({unique}"}),
        "a broken grammar": invalid(structured_outputs={"grammar": f"root ::= {unique}"}),
        "a broken schema": invalid(structured_outputs={"json": {"$ref": f"#/$defs/{unique}"}}),
        "a deep schema": invalid(structured_outputs={"json": json.dumps(deep_schema)}),
        "an empty prompt": completion(prompt=random.choice(["", [], [[]]])),
        "a token outside the vocabulary": completion(prompt=[5, VOCABULARY_SIZE]),
        "a bad prompt among good ones": completion(prompt=[unique, "", unique]),
        "a lone surrogate": completion(prompt=f"{unique}\ud83e"),
        "too many tokens": completion(prompt=[5] * (CONTEXT + 1)),
        "too long a text": completion(prompt=f"{unique} " * 2000),
        "too long an output": completion(max_tokens=CONTEXT),
        "too many logprobs": completion(logprobs=100),
        "too many choices": completion(n=100_000, temperature=1),
        "too many prompts": completion(prompt=["a"] * 17_000),
        "too many stop strings": completion(stop=[f"{unique}{number}" for number in range(1000)]),
        "too long a stop string": completion(stop=unique * 1000),
        "too many bad words": completion(bad_words=[f"{unique}{number}" for number in range(2000)]),
        "a feature that is not there": completion(use_beam_search=True),
        "no messages": chat(messages=[]),
        "an image for a text model": chat(messages=[{"role": "user", "content": [{"type": "image_url"}]}]),
        "a template of the client's": chat(chat_template="{{ 7 * 7 }}" + unique),
        "an unknown tool": chat(tool_choice={"type": "function", "function": {"name": unique}}),
        "stored state": (RESPONSES, {"input": unique, "previous_response_id": unique}),
        "a message without a limit": (MESSAGES, {"messages": hello}),
        "embeddings from a generator": ("/v1/embeddings", {"input": unique}),
    }
    too_large = good + b" " * MAX_BODY_BYTES
    others = {
        "too large a body": (http_request(path, too_large), 413),
        "too large a body in chunks": (http_request(path, too_large, chunked=True), 413),
        "too long a header": (http_request(path, good, content_type=unique * 9000), 431),
        "not HTTP": (f"{unique} \0\r\n\r\n".encode(), 400),
        "an unknown model": (http_request(*invalid(model=unique)), 404),
        "an unknown route": (http_request(f"/v1/{unique}", good), 404),
        "a wrong method": (http_request(path, method="GET"), 405),
        "a wrong content type": (http_request(path, good, content_type=f"text/{unique}"), 400),
    }
    name = [*bodies, *others][turn % (len(bodies) + len(others))]
    return Fault(name, *others[name]) if name in others else Fault(name, http_request(*bodies[name]), 400)
