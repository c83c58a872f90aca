"""Real servers under signals, at rest, and out of file descriptors."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anthropic
import httpx2
import openai
import psutil
import pytest

from tests.support.processes import is_running, survivors
from tests.support.server import Server, connect
from tests.support.waiting import PATIENCE_SECONDS, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /proc")

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "Hello"}]
AS_FIRST_PROCESS = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]


@contextmanager
def held_command(folder, *arguments, wrapper=()):
    command = [*wrapper, sys.executable, "-m", "tests.support.held_server", str(folder), *map(str, arguments)]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield Server(process)
    finally:
        process.kill()
        process.wait()


@contextmanager
def held_server(folder, model, *flags):
    with held_command(folder, "serve", model, "--port=0", "--num-threads=1", "--device=cpu", *flags) as server:
        server.url, server.model = server.wait_for_log(r"serving on (\S+)")[1], model
        with connect(server.url) as server.client:
            yield server


def hold(folder, work, how=""):
    (folder / work).write_text(how)


def wait_until_held(folder, work):
    wait_until((folder / f"{work}.reached").exists)


def exit_status(server):
    server.wait_for_log(None)
    assert "Traceback" not in "".join(server.log)
    return server.process.wait()


def address(server):
    return "127.0.0.1", int(server.url.rpartition(":")[2])


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(address(server)) != 0


def sleeps_for_a_second(processes):
    def count_wake_ups():
        counts = {}
        for status in (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/status")):
            with suppress(OSError):
                counts[status] = re.findall(r"ctxt_switches:\s*(\d+)", status.read_text())
        return counts

    before = count_wake_ups()
    time.sleep(1)
    assert before
    return count_wake_ups() == before


@pytest.mark.slow
def test_sigterm_to_every_process_lets_running_requests_finish(tiny_llama, tmp_path):
    flags = ["--tensor-parallel-size=2", f"--shutdown-timeout={10 * PATIENCE_SECONDS}"]
    with held_server(tmp_path, tiny_llama, *flags) as server, ThreadPoolExecutor(1) as pool:
        driver = psutil.Process(server.process.pid)
        assert len(driver.children()) == 2
        extra = {"structured_outputs": {"regex": "[a-z]{200}"}}
        request = {"model": tiny_llama, "prompt": "a", "temperature": 0, "extra_body": extra}
        expected = server.client.completions.create(**request).choices[0].text
        # With the one that tries out constraints.
        children = driver.children()
        hold(tmp_path, "steps")
        hold(tmp_path, "preparing")
        whole = pool.submit(server.client.completions.create, **request)
        wait_until_held(tmp_path, "preparing")
        (tmp_path / "preparing").unlink()
        stream = server.client.completions.create(**request, stream=True)
        wait_until_held(tmp_path, "steps")
        with socket.create_connection(address(server), PATIENCE_SECONDS) as idle:
            idle.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert idle.recv(1000).startswith(b"HTTP/1.1 200")
            for process in (*children, driver):
                process.terminate()
            assert idle.recv(1) == b""
            wait_until(lambda: refuses_connections(server))
            assert all(map(is_running, children))
            (tmp_path / "steps").unlink()
            assert "".join(chunk.choices[0].text for chunk in stream) == whole.result().choices[0].text == expected
            assert exit_status(server) == 0
        assert survivors(children) == []


@pytest.mark.parametrize(("way", "status"), [("time limit", 0), ("second signal", 0), ("Ctrl-C", 130)])
@pytest.mark.slow
def test_the_end_waits_for_no_step_and_no_thread_and_tells_each_client(tiny_llama, tmp_path, way, status):
    limit = 0.2 if way == "time limit" else 10 * PATIENCE_SECONDS
    with ThreadPoolExecutor(2) as pool, held_server(tmp_path, tiny_llama, f"--shutdown-timeout={limit}") as server:
        claude = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        message = {"model": tiny_llama, "messages": HELLO, "max_tokens": 9}
        hold(tmp_path, "steps", "for ever")
        whole = pool.submit(server.client.completions.create, model=tiny_llama, prompt="a")
        wait_until_held(tmp_path, "steps")
        streams = [
            server.client.chat.completions.create(**message, stream=True),
            claude.messages.create(**message, stream=True),
        ]
        hold(tmp_path, "preparing", "for ever")
        preparing = pool.submit(claude.messages.create, **message)
        wait_until_held(tmp_path, "preparing")

        server.process.send_signal(signal.SIGINT if way == "Ctrl-C" else signal.SIGTERM)
        if way == "second signal":
            wait_until(lambda: server.process.terminate() or whole.done())
        for stream, kind in zip(streams, (openai.APIError, anthropic.APIStatusError), strict=True):
            with pytest.raises(kind, match="shutting down"):
                list(stream)
        assert whole.exception().status_code == preparing.exception().status_code == 503
        assert whole.exception().body["type"] == "ServiceUnavailableError"
        assert preparing.exception().body["type"] == "error"
        assert exit_status(server) == status


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 0), ("SIGINT", 130)])
@pytest.mark.parametrize("wrapper", [[], AS_FIRST_PROCESS], ids=["plain", "as PID 1"])
@pytest.mark.slow
def test_a_signal_ends_a_load_that_is_in_native_code(tmp_path, name, status, wrapper):
    if wrapper and (not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode):
        pytest.skip("Needs a PID namespace.")
    hold(tmp_path, "loading", "for ever")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "socket")
        with held_command(tmp_path, "serve", "m", "--uds", path, wrapper=wrapper) as server:
            wait_until_held(tmp_path, "loading")
            process = psutil.Process(server.process.pid)
            (process.children()[0] if wrapper else process).send_signal(signal.Signals[name])
            assert exit_status(server) == status
        assert not os.path.exists(path)


@pytest.mark.slow
def test_ctrl_c_ends_a_batch_in_the_middle_of_a_step(tiny_llama, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}}))
    hold(tmp_path, "steps", "for ever")
    with held_command(tmp_path, "run-batch", tiny_llama, "-i", tmp_path / "in", "-o", tmp_path / "out") as batch:
        wait_until_held(tmp_path, "steps")
        batch.process.send_signal(signal.SIGINT)
        assert exit_status(batch) == 130


@pytest.mark.slow
def test_a_server_sleeps_when_idle_and_outlasts_more_connections_than_it_has_files(tiny_llama, tmp_path):
    hold(tmp_path, "open-files", "64 128")
    with held_server(tmp_path, tiny_llama) as server:
        process = psutil.Process(server.process.pid)
        assert process.rlimit(psutil.RLIMIT_NOFILE) == (128, 128)
        server.client.completions.create(model=tiny_llama, prompt="a")
        wait_until(lambda: sleeps_for_a_second([process]), 30)
        with ExitStack() as silent:
            # So that they all come at once.
            process.suspend()
            for _ in range(400):
                silent.enter_context(socket.create_connection(address(server)))
            process.resume()

            def is_served():
                with suppress(httpx2.TransportError):
                    return httpx2.post(f"{server.url}/v1/completions", json={"prompt": "a"}).status_code == 200

            wait_until(is_served, 30)
        server.process.terminate()
        assert exit_status(server) == 0
