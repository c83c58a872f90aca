"""Short ways to call a server through the `openai` client. Sampling is greedy unless a field says otherwise."""

from contextlib import contextmanager

import openai
import pytest

HELLO = [{"role": "user", "content": "Hello"}]


def complete(server, prompt="Snow is white", stream=False, **fields):
    body = {"temperature": 0, "max_tokens": 8, **fields}
    reply = server.client.completions.create(model="", prompt=prompt, stream=stream, extra_body=body)
    return list(reply) if stream else reply


def chat(server, messages=HELLO, stream=False, **fields):
    body = {"temperature": 0, **fields}
    reply = server.client.chat.completions.create(model="", messages=messages, stream=stream, extra_body=body)
    return list(reply) if stream else reply


def post(server, path, **body):
    return server.client.post(server.url + path, body=body, cast_to=object)


@contextmanager
def refused(field, words=None):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        yield caught
    assert caught.value.body["param"] == field
