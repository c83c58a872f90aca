"""Plain HTTP on a test's own server, and a hold on any of its functions."""

import http.client
import json
import threading
from contextlib import closing
from types import SimpleNamespace

from tests.support.waiting import PATIENCE_SECONDS

HELLO = [{"role": "user", "content": "Hello"}]
JSON_TYPE = {"Content-Type": "application/json"}
# A small good body for each kind of route of a model that generates.
GENERATING = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/invocations": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
}
TOKENIZING = {
    "/tokenize": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/detokenize": {"tokens": [5]},
}


def connect(served):
    return http.client.HTTPConnection(served.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)


def start(served, path, body=None):
    """A request whose answer has not been read. Bytes go as they are, and an iterator of them in chunks."""
    connection = connect(served)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, JSON_TYPE)
    return connection


def finish(connection):
    with closing(connection):
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, text=reply.read().decode())


def ask(served, path, body=None):
    return finish(start(served, path, body))


def assert_refused(reply, path, status, words):
    """In the form of the path's protocol."""
    assert reply.status == status, reply.text
    body = json.loads(reply.text)
    assert words in body["error"]["message"]
    if path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
    else:
        assert body["error"]["code"] == status
    return body["error"]


def admission(served):
    return served.server.app.state.admission


def is_idle(served):
    return (admission(served).sequences, admission(served).bytes) == (0, 0)


class Hold:
    """Calls for which `applies` is true wait, until the end of a `with` block."""

    def __init__(self, monkeypatch, owner, name, applies=lambda *arguments: True):
        self.calls = []
        self._released = threading.Event()
        original = getattr(owner, name)

        def held(*arguments, **keywords):
            if applies(*arguments):
                self.calls.append(arguments)
                assert self._released.wait(PATIENCE_SECONDS)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()
