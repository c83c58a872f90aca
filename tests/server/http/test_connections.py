"""Clients that send too much or too little, stop reading or leave, over bare sockets."""

import http.client
import json
import re
import socket
import ssl
import struct
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from email.utils import parsedate_to_datetime

import pytest
from fastapi import Response

from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process
from tests.support.certificates import save_certificate
from tests.support.waiting import wait_until

# Less than the default time-out, so that a test cannot pass by that.
PATIENCE_SECONDS = 40
LARGE = 12 << 20
KEY = "x-api-key: unused\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True, "stream": True}
plain_and_tls = pytest.mark.parametrize("served", ["plain", "tls"], indirect=True)


@pytest.fixture(scope="module")
def servers(tiny_llama, tmp_path_factory):
    certificate, key = save_certificate(tmp_path_factory.mktemp("tls"))
    # No request of this length ends by itself before a test times out.
    arguments = EngineArgs(tiny_llama, hf_overrides={"max_position_embeddings": 400_000}, num_threads=1)
    engine = AsyncLLM.from_engine_args(arguments)
    with (
        served_in_process(engine, api_key=["unused"]) as plain,
        served_in_process(engine, api_key=["unused"], ssl_certfile=certificate, ssl_keyfile=key) as tls,
    ):
        plain.context, tls.context = None, ssl.create_default_context(cafile=certificate)
        tls.files = {"ssl_certfile": certificate, "ssl_keyfile": key}
        for each in (plain, tls):
            each.server.app.add_api_route("/large", lambda: Response(bytes(LARGE)))
        yield {"plain": plain, "tls": tls}
    engine.shutdown()


@pytest.fixture
def served(servers, request, caplog):
    running = servers[getattr(request, "param", "plain")]
    shared = running.server.connections
    before = shared.timeout, shared.max_connections
    yield running
    shared.timeout, shared.max_connections = before
    wait_until(lambda: not (shared.connections or shared.tasks or shared.idle), PATIENCE_SECONDS)
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


@contextmanager
def connected(served, buffer_bytes=None):
    with ExitStack() as stack:
        client = stack.enter_context(socket.socket())
        if buffer_bytes:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
        client.settimeout(PATIENCE_SECONDS)
        client.connect(("127.0.0.1", int(served.url.rpartition(":")[2])))
        if served.context:
            client = stack.enter_context(served.context.wrap_socket(client, server_hostname="127.0.0.1"))
        yield client


def post(body, headers=KEY):
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{headers}"
    return f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode()


def reply(client):
    with closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        response.body = response.read()
    return response


def read_to_end(client):
    pieces = []
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            pieces.append(piece)
    return b"".join(pieces)


def statuses(client):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", read_to_end(client))]


def wait_for_load(served, count):
    wait_until(lambda: served.engine.stats().running_count == count, PATIENCE_SECONDS)
    if not count:
        wait_until(lambda: served.engine.stats().cache_usage == 0, PATIENCE_SECONDS)


def wait_for_connections(served, count):
    wait_until(lambda: len(served.server.connections.connections) == count, PATIENCE_SECONDS)


def head_of(size):
    start = b"GET /health HTTP/1.1\r\nCookie: "
    return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"


def test_each_request_may_fill_the_header_limit_to_the_byte(served):
    with connected(served) as client:
        for size, status in [(65536, 200), (65536, 200), (65537, 431)]:
            client.sendall(head_of(size))
            assert (response := reply(client)).status == status
        assert "--max-header-bytes" in json.loads(response.body)["error"]["message"]


@plain_and_tls
@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"GET /", b"a"),
        (b"GET / HTTP/1.1\r\nA: ", b"a"),
        (b"GET / HTTP/1.1\r\n", b"A: b\r\n"),
        (b"", b"\r\n"),
        (post({}).partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"A: b\r\n"),
    ],
    ids=["path", "value", "headers", "blank lines", "trailers"],
)
def test_an_endless_head_gets_a_431_that_it_can_read(served, start, filler):
    with connected(served) as client:
        client.sendall(start + filler * (LARGE // len(filler)))
        assert reply(client).status == 431


def test_a_silent_or_trickling_client_runs_out_of_time(served):
    served.server.connections.timeout = 0.2
    with connected(served) as client:
        assert client.recv(1) == b""
    with connected(served) as client:
        client.sendall(b"GET /health HTTP/1.1\r\n")
        assert reply(client).status == 408
    for start, drop in [(b"GET /", b"a"), (HEALTH, b"\r\n"), (HEALTH + b"GET /", b"a")]:
        with connected(served) as client, pytest.raises(ConnectionError):
            client.sendall(start)
            wait_until(lambda: client.sendall(drop), PATIENCE_SECONDS)  # noqa: B023


def test_a_handshake_that_never_comes_runs_out_of_time(servers):
    with served_in_process(servers["tls"].engine, client_timeout=0.2, **servers["tls"].files) as served:
        served.context = None
        with connected(served) as client:
            assert read_to_end(client) == b""


def test_the_time_out_spares_a_long_request_and_a_kept_connection(served):
    with connected(served) as kept, connected(served) as waiting:
        kept.sendall(HEALTH)
        first = reply(kept)
        waiting.sendall(HEALTH)
        reply(waiting)
        served.server.connections.timeout = 0.1
        waiting.sendall(post({**ENDLESS, "stream": False}))
        wait_for_load(served, 1)
        time.sleep(1.1)
        assert served.engine.stats().running_count == 1
        kept.sendall(HEALTH)
        assert parsedate_to_datetime(reply(kept).headers["date"]) > parsedate_to_datetime(first.headers["date"])


def test_pipelined_requests_are_answered_in_order_up_to_a_bound(served):
    short = post({"prompt": "a", "max_tokens": 1})
    with connected(served) as client:
        client.sendall(short + post({}) + HEALTH + post({}, "Connection: close\r\n"))
        assert statuses(client) == [200, 400, 200, 401]
    with connected(served) as client:
        client.sendall(short + HEALTH * 200_000)
        assert statuses(client) == [200] * 33
    for excess in (post({"prompt": "a" * LARGE}), head_of(LARGE), b"nonsense\r\n\r\n"):
        with connected(served) as client:
            client.sendall(post({**ENDLESS, "max_tokens": 300}) + excess)
            text = read_to_end(client)
            assert text.count(b"HTTP/1.1") == 1
            assert text.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")


@plain_and_tls
@pytest.mark.parametrize("header", ["", "Connection: close\r\n"])
def test_a_client_that_sends_its_whole_body_first_can_read_an_early_refusal(served, header):
    with connected(served) as client:
        client.sendall(post({"prompt": "a" * LARGE}, header))
        assert reply(client).status == 401
        if not header:
            client.sendall(HEALTH)
            assert reply(client).status == 200


@pytest.mark.parametrize("header", ["", "Connection: close\r\n"])
def test_a_refused_body_may_not_go_on_for_ever(served, header):
    served.server.connections.timeout = 0.2
    with connected(served) as client, pytest.raises(ConnectionError):
        client.sendall(f"POST /tokenize HTTP/1.1\r\n{header}Content-Length: {1 << 40}\r\n\r\n".encode())
        wait_until(lambda: client.sendall(bytes(1000)), PATIENCE_SECONDS)


def test_an_upgrade_to_http_2_is_ignored_and_what_is_not_http_is_refused(served):
    upgrade = f"{KEY}Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    with connected(served) as client:
        for _ in range(2):
            client.sendall(post({"prompt": "a", "max_tokens": 3, "ignore_eos": True}, upgrade))
            assert json.loads(reply(client).body)["usage"]["completion_tokens"] == 3
    broken_chunk = post({}).partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n"
    for text in (b"\x16\x03\x01", b"CONNECT / HTTP/1.1\r\n\r\n", b"GET /\xff HTTP/1.1\r\n\r\n", broken_chunk):
        with connected(served) as client:
            client.sendall(text)
            assert statuses(client) == [400]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", ["half close", "reset", "behind a request", "behind a large request"])
def test_every_way_to_leave_aborts_the_request(served, stream, way):
    with connected(served) as client:
        client.sendall(post({**ENDLESS, "stream": stream}))
        wait_for_load(served, 1)
        if way == "reset":
            client.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
            )
            client.close()
        else:
            if way != "half close":
                client.sendall(post({**ENDLESS, "user": "a" * (LARGE if "large" in way else 1)}))
            client.shutdown(socket.SHUT_WR)
        wait_for_load(served, 0)


@contextmanager
def stalled_stream(served):
    with connected(served, 4096) as client:
        wait_for_connections(served, 1)
        [connection] = served.server.connections.every()
        # Megabytes of tokens would take seconds.
        connection.client_transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.sendall(post({**ENDLESS, "logprobs": 20}))
        yield client, connection


@plain_and_tls
@pytest.mark.slow
def test_a_client_that_stops_reading_a_stream_is_dropped_and_its_blocks_come_back(served, caplog):
    served.server.connections.timeout = 0.5
    with stalled_stream(served):
        wait_for_connections(served, 0)
        wait_for_load(served, 0)
    assert "read nothing for 0.5 s" in caplog.text


def test_a_half_close_behind_a_full_buffer_aborts_at_once(served):
    with stalled_stream(served) as (client, connection):
        wait_until(lambda: connection.flow.write_paused)
        client.shutdown(socket.SHUT_WR)
        wait_for_load(served, 0)


@plain_and_tls
@pytest.mark.parametrize("header", ["", "Connection: close\r\n"])
@pytest.mark.slow
def test_a_client_that_does_not_read_a_large_reply_is_dropped(served, header, caplog):
    served.server.connections.timeout = 0.5
    with connected(served) as client:
        client.sendall(f"GET /large HTTP/1.1\r\n{KEY}{header}\r\n".encode())
        assert client.recv(12) == b"HTTP/1.1 200"
        wait_for_connections(served, 0)
    assert "read nothing" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells of such small progress.")
@pytest.mark.slow
def test_a_slow_reader_gets_all_of_a_large_reply(servers, monkeypatch):
    """So slow that the server's own buffer never moves: only the kernel's does."""
    with ExitStack() as stack:
        clients = []
        for served in servers.values():
            monkeypatch.setattr(served.server.connections, "timeout", 2.0)
            clients.append(client := stack.enter_context(connected(served, 16384)))
            client.sendall(f"GET /large HTTP/1.1\r\n{KEY}Connection: close\r\n\r\n".encode())
        starts = [b"", b""]
        for _ in range(60):
            starts = [start + client.recv(8192) for start, client in zip(starts, clients, strict=True)]
            time.sleep(0.05)
        for start, client in zip(starts, clients, strict=True):
            assert len((start + read_to_end(client)).partition(b"\r\n\r\n")[2]) == LARGE


def test_connections_are_probed_for_a_peer_that_has_vanished(served):
    with connected(served):
        wait_for_connections(served, 1)
        accepted = served.server.connections.every()[0].client_transport.get_extra_info("socket")
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        if sys.platform == "linux":
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60


def test_a_full_server_drops_an_idle_connection_and_never_a_busy_one(served):
    served.server.connections.max_connections = 2
    with connected(served) as busy, connected(served) as idle:
        busy.sendall(post({**ENDLESS, "stream": False}))
        wait_for_load(served, 1)
        wait_for_connections(served, 2)
        with connected(served) as new:
            assert read_to_end(idle) == b""
            new.sendall(post({**ENDLESS, "stream": False}))
            wait_for_load(served, 2)
            with connected(served) as refused:
                refused.sendall(HEALTH)
                response = reply(refused)
                assert (response.status, response.headers["retry-after"]) == (503, "1")
            assert served.engine.stats().running_count == 2
