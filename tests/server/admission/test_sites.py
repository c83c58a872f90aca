"""A server with no key answers its own clients, and no web page. Foreign names are only ever headers here."""

import socket
from contextlib import contextmanager

import anthropic
import httpx2
import pytest

from octavo.server.http.address import reserve, reserve_path
from octavo.server.listen_options import ListenOptions
from octavo.server.run import HttpServer
from tests.support.app import registry_of

BODY = {"prompt": "a", "max_tokens": 1}


@contextmanager
def bound(engine, **options):
    listening = ListenOptions(**options)
    with reserve_path(listening.uds) if listening.uds else reserve(listening.host, 0) as reserved:
        server = HttpServer(registry_of(engine), listening, reserved)
        url = server.start().replace("0.0.0.0", "127.0.0.1").replace("unix:", "http://")
        try:
            with httpx2.Client(base_url=url, transport=httpx2.HTTPTransport(uds=listening.uds)) as client:
                yield client
        finally:
            server.stop(5)
            server.wait()


@pytest.fixture(scope="module")
def clients(tiny):
    with bound(tiny.engine, host="127.0.0.1") as loopback, bound(tiny.engine, host="0.0.0.0") as anywhere:
        yield loopback, anywhere


def status(client, host=None, origin=None, **more):
    headers = {name: value for name, value in {"Host": host, "Origin": origin, **more}.items() if value is not None}
    reply = client.post("/v1/completions", json=BODY, headers=headers)
    if reply.status_code == 403:
        assert "--allowed-origins" in reply.json()["error"]["message"]
    return reply.status_code


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:81", "127.0.0.1:8000", "[::1]:8000", "0.0.0.0:8000"])
def test_a_name_that_cannot_be_rebound_is_answered(clients, host):
    assert [status(client, host) for client in clients] == [200, 200]


@pytest.mark.parametrize(
    "host",
    ["a.example", "a.example:8000", "localhost.a.example", "127.0.0.1.a.example", "localhost@a.example", "llm_1"],
)
def test_a_foreign_host_is_refused_on_loopback_alone(clients, host):
    assert [status(client, host, **{"X-Forwarded-Host": "localhost"}) for client in clients] == [403, 200]
    assert [client.get("/metrics", headers={"Host": host}).status_code for client in clients] == [403, 200]


@pytest.mark.parametrize(
    ("host", "origin", "expected"),
    [
        ("localhost:8000", "http://localhost:8000", 200),
        ("127.0.0.1:8000", "http://localhost:8000", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("192.0.2.7:81", "http://192.0.2.7:81", 200),
        ("192.0.2.7:443", "https://192.0.2.7", 200),
        ("a.example:8000", "http://a.example:8000", 403),
        ("localhost:8000", "https://a.example", 403),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "http://localhost", 403),
        ("localhost:8000", "http://192.0.2.7:8000", 403),
        ("192.0.2.7:8000", "http://localhost:8000", 403),
        ("localhost:8000", "app://localhost:8000", 403),
        ("localhost:8000", "null", 403),
        ("localhost:8000", "http://[", 403),
    ],
)
def test_only_the_servers_own_pages_are_answered_on_any_bind(clients, host, origin, expected):
    assert [status(client, host, origin) for client in clients] == [expected] * 2


def test_the_flag_that_a_refusal_names_admits_that_proxy_or_web_app_and_no_other(tiny, clients):
    refusals = [
        clients[0].get("/version", headers=h) for h in ({"Host": "llm.example"}, {"Origin": "https://a.example"})
    ]
    origins = [reply.text.partition("--allowed-origins ")[2].partition(",")[0] for reply in refusals]
    with bound(tiny.engine, allowed_origins=origins) as client:
        assert status(client, "llm.example:8443") == status(client, "llm.example", "https://a.example") == 200
        assert status(client, "b.example") == status(client, origin="http://a.example") == 403
        preflight = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
        assert client.options("/v1/completions", headers=preflight).status_code == 200


@pytest.mark.parametrize("options", [{"api_key": ["key"]}, {"allowed_origins": ["*"]}])
def test_a_key_or_a_star_lifts_both_rules(tiny, options):
    with bound(tiny.engine, **options) as client:
        assert status(client, "a.example", "https://b.example", Authorization="Bearer key") == 200


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="Needs Unix sockets.")
def test_a_unix_socket_takes_any_host_and_no_foreign_page(tiny, tmp_path, monkeypatch):
    # A socket's path has a short limit.
    monkeypatch.chdir(tmp_path)
    with bound(tiny.engine, uds="socket") as client:
        assert (status(client, "a.example"), status(client, "a.example", "http://a.example")) == (200, 403)


def test_anthropics_client_gets_its_own_403(tiny):
    client = anthropic.Anthropic(base_url=tiny.url, api_key="unused", default_headers={"Origin": "null"})
    with client, pytest.raises(anthropic.PermissionDeniedError, match="--allowed-origins ORIGIN"):
        client.messages.count_tokens(model="org/tiny", messages=[{"role": "user", "content": "a"}])
