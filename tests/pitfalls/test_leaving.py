"""No work goes on for a client that has left."""

import http.client
import json
import re
import time
from contextlib import closing, nullcontext

import httpx2
import pytest

from tests.support.calls import HELLO, chat
from tests.support.server import PATIENCE_SECONDS
from tests.support.waiting import wait_until


def read_metrics(served, *names):
    text = httpx2.get(f"{served.url}/metrics", timeout=PATIENCE_SECONDS).text
    return tuple(float(re.search(rf"^vllm:{name}\S* (\S+)$", text, re.MULTILINE)[1]) for name in names)


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.slow
def test_the_gauges_return_to_zero_when_the_socket_closes(served, slowed, n, stream, is_queued):
    def start(**fields):
        connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
        body = {"messages": HELLO, "temperature": 0, "ignore_eos": True, "max_tokens": 2000, **fields}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        return closing(connection)

    def wait_for(running, waiting):
        wait_until(lambda: read_metrics(served, "num_requests_running", "num_requests_waiting") == (running, waiting))

    totals = [rf'request_success_total\S*"{reason}"' for reason in ("abort", "length")]
    aborted, completed = read_metrics(served, *totals)
    # Three sequences are all that the server runs at once.
    ahead = 3 if is_queued else 0
    with start(n=ahead) if is_queued else nullcontext():
        wait_for(ahead, 0)
        with start(n=n, stream=stream):
            wait_for(*((ahead, n) if is_queued else (n, 0)))
            time.sleep(1)
        wait_for(ahead, 0)
    wait_for(0, 0)
    wait_until(lambda: read_metrics(served, "kv_cache_usage_perc", *totals) == (0, aborted + ahead + n, completed))
    assert chat(served, max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
