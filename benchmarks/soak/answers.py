"""Extracts the parts of a reply that must not depend on the load, in one form for streams and whole bodies."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from benchmarks.soak.questions import MESSAGES, RESPONSES, Question
from benchmarks.soak.wire import Reply

Answer = dict[str, Any]


def read_answer(question: Question, reply: Reply) -> Answer:
    """Raises for a reply that is not a complete success."""
    if reply.status != 200:
        raise ValueError(f"The reply is {reply}")
    read = {RESPONSES: _read_response, MESSAGES: _read_message}.get(question.path, _read_choices)
    if not question.body.get("stream"):
        return read([json.loads(reply.body)])
    lines = [line[6:] for line in reply.body.split(b"\n") if line.startswith(b"data: ")]
    if read is _read_choices and lines.pop() != b"[DONE]":
        raise ValueError("The stream does not end with [DONE].")
    events = list(map(json.loads, lines))
    if errors := [event["error"] for event in events if event.get("error")]:
        raise ValueError(f"The stream failed: {errors[0]}")
    return read(events)


def digests(answer: Answer) -> dict[str, bytes]:
    """JSON writes a float exactly, so equal digests mean equal bits."""
    return {name: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest() for name, value in answer.items()}


def _read_choices(chunks: list[dict[str, Any]]) -> Answer:
    answer: Answer = {}

    def extend(name: str, more: str | list[Any] | None) -> None:
        if more:
            answer[name] = answer[name] + more if name in answer else more

    for chunk in chunks:
        for choice in chunk["choices"]:
            index, message = choice["index"], choice.get("message") or choice.get("delta") or {}
            if f"finish {index}" in answer:
                raise ValueError(f"Choice {index} goes on after its end.")
            extend(f"text {index}", choice.get("text") or message.get("content"))
            extend(f"token_ids {index}", choice.get("token_ids"))
            for name, values in (choice["logprobs"] or {}).items():
                extend(f"logprobs.{name} {index}", values)
            for position, call in enumerate(message.get("tool_calls") or ()):
                for name, text in call["function"].items():
                    extend(f"call {call.get('index', position)} {name} {index}", text)
            if choice["finish_reason"]:
                answer[f"finish {index}"] = choice["finish_reason"], choice["stop_reason"]
            # Completions have these on the choice, and chats on the body.
            for name in ("prompt_token_ids", "prompt_logprobs"):
                if value := choice.get(name) or chunk.get(name):
                    answer[f"{name} {index}"] = value
    usage = chunks[-1]["usage"]
    return answer | {"model": chunks[-1]["model"], "usage": (usage["prompt_tokens"], usage["completion_tokens"])}


def _read_response(events: list[dict[str, Any]]) -> Answer:
    response = events[-1].get("response", events[-1])
    text = "".join(part["text"] for item in response["output"] for part in item["content"])
    streamed = "".join(event["delta"] for event in events if event.get("type") == "response.output_text.delta")
    if len(events) > 1 and streamed != text:
        raise ValueError(f"The deltas join to {streamed!r}, but the response has {text!r}.")
    usage = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    return {"text": text, "finish": response["status"], "model": response["model"], "usage": usage}


def _read_message(events: list[dict[str, Any]]) -> Answer:
    message = events[0].get("message", events[0])
    text = "".join(block["text"] for block in message["content"])
    for event in events[1:]:
        if event["type"] == "content_block_delta":
            text += event["delta"]["text"]
        elif event["type"] == "message_delta":
            message = message | event["delta"] | {"usage": event["usage"]}
    counts = message["usage"]
    usage = counts["input_tokens"] + counts["cache_read_input_tokens"], counts["output_tokens"]
    finish = message["stop_reason"], message["stop_sequence"]
    return {"text": text, "finish": finish, "model": message["model"], "usage": usage}
