"""The listening flags and the terminal clients, against real servers."""

import http.client
import io
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager

import openai
import pytest

from octavo.cli.main import main
from octavo.errors import ConfigurationError
from octavo.server.http.address import reserve_path
from octavo.server.listen_options import ListenOptions
from tests.support.server import Server

ORIGIN = "https://app.example"


@contextmanager
def api_server(model, *flags):
    command = [sys.executable, "-m", "octavo.entrypoints.openai.api_server", "--model", model, "--num-threads=1"]
    process = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        server = Server(process)
        server.url = server.wait_for_log(r"serving on (\S+)")[1]
        yield server
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def guarded(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    template = "\n{% for message in messages %}\n{{ message.content }}\n{% endfor %}\n\n \n"
    (folder / "chat.jinja").write_text(template, "utf-16", newline="\r\n")
    (folder / "server.yaml").write_text(
        f"host: 127.0.0.1\nport: 0\napi-key: [one, two]\nallowed-origins: [{ORIGIN}]\nroot-path: /llm/\n"
        f"chat-template: {folder / 'chat.jinja'}\nenable-request-id-headers: true\nmax-model-len: 64\n"
        "override-generation-config: {temperature: 0}\ndisable-access-log-for-endpoints: /health\n"
    )
    with api_server(tiny_llama, "--config", str(folder / "server.yaml")) as server:
        yield server


def fetch(server, path, headers=(), method="GET"):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request(method, path, headers=dict(headers))
        response = connection.getresponse()
        response.read()
        return response


@pytest.mark.slow
def test_key_guards_all_but_the_probes_with_and_without_the_root_path(guarded):
    for root in ("", "/llm"):
        for path in ("/health", "/ping", "/metrics"):
            assert fetch(guarded, root + path).status == 200
        for path in ("/v1/models", "/invocations", "/tokenize", "/docs", "/version", "/v1/models/health"):
            assert fetch(guarded, root + path).status == 401
        for header in ({"Authorization": "Bearer one"}, {"authorization": "bearer two"}, {"x-api-key": "two"}):
            assert fetch(guarded, f"{root}/v1/models", header).status == 200
    for wrong in ("Bearer on", "Bearer", "Basic one", "Bearer é"):
        assert fetch(guarded, "/v1/models", {"Authorization": wrong}).status == 401
    guarded.wait_for_log('GET /llm/ping HTTP/1.1" 200')
    assert "GET /health" not in "".join(guarded.log)


@pytest.mark.slow
def test_cors_and_request_ids_reach_refusals_too(guarded):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert fetch(guarded, "/v1/completions", {"Origin": ORIGIN, **preflight}, "OPTIONS").status == 200
    assert fetch(guarded, "/v1/completions", {"Origin": "https://b.example", **preflight}, "OPTIONS").status == 400
    refusal = fetch(guarded, "/v1/models", {"Origin": ORIGIN, "X-Request-Id": "mine"})
    assert (refusal.headers["access-control-allow-origin"], refusal.headers["x-request-id"]) == (ORIGIN, "mine")
    assert len({fetch(guarded, "/health").headers["x-request-id"] for _ in range(2)}) == 2


def test_chat_and_complete_print_what_the_openai_client_gets(guarded, tiny_llama, monkeypatch, capsys):
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="one") as client:
        messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
        reply = client.chat.completions.create(model=tiny_llama, messages=messages).choices[0].message.content
        text = client.completions.create(model=tiny_llama, prompt="Hi", max_tokens=9).choices[0].text
        prompt = client.post(f"{guarded.url}/tokenize", body={"messages": messages}, cast_to=object)["tokens"]
        assert client.post(f"{guarded.url}/detokenize", body={"tokens": prompt}, cast_to=object)["prompt"] == "S\nHi\n"
    assert reply and text
    flags = ["--url", guarded.url, "--api-key", "two"]
    assert main(["chat", *flags, "--system-prompt", "S", "-q", "Hi"]) == 0
    assert capsys.readouterr().out == f"{reply}\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\x01" * 100 + "\nHi\n"))
    assert main(["complete", *flags, "--max-tokens", "9"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{text}\n"
    assert "maximum context length" in printed.err
    for more, words in [(["--api-key", "three"], "valid key"), (["--model-name", "other"], "does not exist")]:
        assert main(["chat", *flags, *more, "-q", "Hi"]) == 1
        assert words in capsys.readouterr().err


def test_chat_says_when_nothing_listens_or_flags_do_not_go_together(capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        assert main(["chat", "--url", url]) == 1
        assert f"No server answers at {url}" in capsys.readouterr().err
        assert main(["chat", "--url", url, "m"]) == main(["chat", "--url", url, "--seed", "1"]) == 2


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("openssl"), reason="Needs Unix sockets and openssl.")
@pytest.mark.slow
def test_tls_on_a_unix_socket_that_a_dead_server_left(tiny_llama):
    # pytest's folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as plain:
        key, certificate, path = (os.path.join(folder, name) for name in ("key", "certificate", "socket"))
        making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
        subprocess.run([*making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(path)
        flags = ["--uds", path, "--ssl-keyfile", key, "--ssl-certfile", certificate, "--disable-uvicorn-access-log"]
        with api_server(tiny_llama, *flags) as server:
            for taken in (path, key):
                with pytest.raises(ConfigurationError, match="another server or a file"), reserve_path(taken):
                    pass
            plain.connect(path)
            with ssl.create_default_context(cafile=certificate).wrap_socket(plain, server_hostname="localhost") as tls:
                tls.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert tls.recv(100).startswith(b"HTTP/1.1 200")
            server.process.terminate()
            server.wait_for_log(None)
            assert "/health" not in "".join(server.log)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key", ""], "key is empty"),
        (["--tool-call-parser", "hermez"], "hermez"),
        (["--ssl-keyfile", "key.pem"], "needs --ssl-certfile"),
        (["--ssl-certfile", "absent.pem"], "Cannot use --ssl-certfile absent.pem"),
    ],
)
def test_bad_listening_flag_is_refused_before_the_model_is_looked_at(tmp_path, capsys, flags, words):
    assert main(["serve", str(tmp_path), "--port", "0", *flags]) == 1
    assert words in capsys.readouterr().err


def test_key_comes_from_the_environment_unless_that_is_empty(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\n")
    assert (ListenOptions().api_key, ListenOptions(api_key=["flag"]).api_key) == (["secret"], ["flag"])
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert ListenOptions().api_key is None
