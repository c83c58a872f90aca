"""The key, TLS, and what stays out of the log."""

import hmac
import http.client
import logging
import re
import ssl
from contextlib import closing

import anthropic
import httpx2
import pytest

from octavo import EngineArgs
from octavo.cli.main import main
from octavo.errors import ConfigurationError
from octavo.server.http.access_log import adopt_uvicorn_log
from octavo.server.listen_options import ListenOptions
from tests.support.app import served_in_process
from tests.support.certificates import save_certificate

CANARY = "canary7731"
KEYS = [f"{CANARY}-one", "two"]
OPEN = ("/health", "/health_generate", "/ping", "/metrics")
METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")


@pytest.fixture(scope="module")
def guarded(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
        with served_in_process(tiny.engine, api_key=KEYS, root_path="/llm", allowed_origins=["*"]) as running:
            yield running


def status(server, method, path, headers=()):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request(method, path, headers=dict(headers))
        return connection.getresponse().status


def test_every_route_but_the_probes_needs_the_key(guarded):
    routes = {re.sub(r"{.*}", "health", route.path) for route in guarded.server.app.routes}
    assert routes > {*OPEN, "/docs", "/openapi.json", "/invocations", "/v1/messages", "/v1/embeddings"}
    for path in routes:
        for root in ("", "/llm"):
            statuses = {status(guarded, method, root + path, {"Origin": "https://a.example"}) for method in METHODS}
            assert statuses == ({200, 405} if path in (*OPEN, "/", "") else {401}), path


@pytest.mark.parametrize(
    "path",
    [
        "/health/../v1/models",
        "/health/%2e%2e/v1/models",
        "/health%2f..%2fv1%2fmodels",
        "/health%3f/../v1/models",
        "/health%0a",
        "//v1/models",
        "/v1/models/",
        "/v1/models?/health",
        "/v1/models#/health",
        "/v1/models;/health",
        "/%761/models",
        "/llm/llm/health",
        "/llmhealth",
        "http://127.0.0.1/v1/models",
        f"/v1/models?api_key={KEYS[0]}",
    ],
)
def test_no_form_of_a_path_or_host_passes_for_a_probe(guarded, path):
    assert status(guarded, "GET", path, {"Host": "a/health?", "X-Forwarded-Prefix": "/health"}) == 401


def test_every_key_is_compared_in_full_whichever_matches(guarded, monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(hmac, "compare_digest", lambda *pair: compared.append(tuple(map(len, pair))) or compare(*pair))
    for key, expected in [(KEYS[0], 200), (KEYS[1], 200), (KEYS[0][:-1], 401), ("", 401), ("x" * 999, 401)]:
        compared.clear()
        assert status(guarded, "GET", "/version", {"x-api-key": key}) == expected
        assert compared == [(32, 32)] * 2


@pytest.mark.parametrize("root", ["", "/llm"])
def test_anthropics_client_gets_its_own_401(guarded, root):
    client = anthropic.Anthropic(base_url=guarded.url + root, api_key="wrong")
    with client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.count_tokens(model="m", messages=[{"role": "user", "content": "a"}])
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    assert httpx2.get(f"{guarded.url}{root}/v1/models").json() == {"error": "Unauthorized"}


def test_tls_can_demand_a_certificate_of_the_client(tiny, tmp_path):
    (certificate, key), known, unknown = (save_certificate(tmp_path, name) for name in ("server", "known", "unknown"))
    options = {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_ca_certs": known[0], "ssl_cert_reqs": 2}

    def stream(url, identity):
        context = ssl.create_default_context(cafile=certificate)
        if identity:
            context.load_cert_chain(*identity)
        return httpx2.post(f"{url}/v1/completions", json={"prompt": "a", "stream": True}, verify=context).text

    with served_in_process(tiny.engine, **options) as served:
        for url, identity in [(served.url, None), (served.url, unknown), (served.url.replace("https", "http"), None)]:
            with pytest.raises(httpx2.TransportError):
                stream(url, identity)
        assert stream(served.url, known).endswith("data: [DONE]\n\n")


@pytest.fixture
def log(caplog, monkeypatch):
    for name in ("uvicorn", "uvicorn.error", "uvicorn.access"):
        for setting in ("handlers", "filters", "level", "propagate"):
            monkeypatch.setattr(logging.getLogger(name), setting, getattr(logging.getLogger(name), setting))
    caplog.set_level(logging.DEBUG, "octavo")
    adopt_uvicorn_log(ListenOptions())
    return lambda: "\n".join(
        caplog.handler.format(record) for record in caplog.records if not record.name.startswith("httpx")
    )


def test_keys_and_prompts_stay_out_of_the_log_even_at_level_debug(guarded, log):
    chat = {"model": guarded.engine.config.source.name, "messages": [{"role": "user", "content": CANARY}]}
    calls = [
        ("/v1/completions", {"prompt": CANARY, "stop": CANARY, "user": CANARY, "max_tokens": 2}, 200),
        ("/v1/completions", {"prompt": CANARY * 2000}, 400),
        ("/v1/completions", {"prompt": {"text": CANARY}}, 400),
        ("/v1/chat/completions", {**chat, "stream": True, "max_tokens": 2, "extra": CANARY}, 200),
        ("/v1/messages", {**chat, "system": CANARY, "max_tokens": 2}, 200),
        ("/v1/responses", {"input": CANARY, "max_output_tokens": 2}, 200),
        ("/tokenize", {"prompt": CANARY}, 200),
    ]
    with httpx2.Client(base_url=guarded.url, params={"key": KEYS[0]}) as client:
        for path, body, expected in calls:
            assert client.post(path, json=body, headers={"Authorization": f"Bearer {KEYS[0]}"}).status_code == expected
            assert client.post(path, json=body, headers={"x-api-key": CANARY}).status_code == 401
    assert log().count('"POST /') == 2 * len(calls)
    assert CANARY not in log()


def test_a_clients_text_stays_one_field_of_one_line(guarded, log):
    status(guarded, "GET", '/a%0a%1b[31m"' + "b" * 5000, {"X-Forwarded-For": b'x - "GET /" 200\t\x85\x9b31m'})
    [line] = log().splitlines()
    assert line.isascii() and line.isprintable() and len(line) < 1000
    assert re.search(r' x\S+ - "GET /a%0\S+ HTTP/1.1" 401$', line, re.IGNORECASE)
    assert line.count('"') == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["m", "--hf-token", "hf", CANARY],
        ["m", f"--hf_token={CANARY}", CANARY],
        ["--model", "m", "--hf-token", "hf", CANARY],
        ["m", "--api-key", "one", f"-{CANARY}"],
        ["m", "--api-key", f"-{CANARY}"],
        ["m", "--api-key", f'["{CANARY}"'],
        ["m", "--api-key", f'["{CANARY}", 5]'],
        ["m", f"--api-kye={CANARY}"],
        ["m", "--hf-tokne", CANARY],
        ["m", "--hf-token", f"{CANARY}\nx"],
    ],
)
def test_an_error_about_flags_quotes_no_secret(flags, capsys):
    assert main(["serve", *flags]) in (1, 2)
    error = capsys.readouterr().err
    assert re.search("api-k|hf.tok", error)
    assert CANARY not in error


@pytest.mark.parametrize(
    "line",
    [
        "api-key: *%s",
        "api-key: !%s",
        "api-key: !a!%s",
        "api-key: '%s",
        "api-key: {%s: 1}",
        "api-key: [a, [%s]]",
        "api-key=%s",
        "api-kye: %s",
        "hf-token: [%s]",
        "hf-token: %s: a",
        "hf-token: %s\nhf_token: b",
    ],
)
def test_an_error_about_a_config_file_quotes_no_secret(line, tmp_path, capsys):
    (tmp_path / "server.yaml").write_text(line % CANARY)
    assert main(["serve", "m", "--config", str(tmp_path / "server.yaml")]) == 1
    error = capsys.readouterr().err
    assert "server.yaml" in error
    assert CANARY not in error


def test_no_repr_shows_a_secret():
    assert CANARY not in repr([EngineArgs("m", hf_token=CANARY), ListenOptions(api_key=[CANARY])])
    with pytest.raises(ConfigurationError, match=r"hf_token must be .* of type bytes\.$"):
        EngineArgs("m", hf_token=CANARY.encode())
