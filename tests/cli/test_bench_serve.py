"""`octavo bench serve`: its arithmetic against scripted chunks on a fake clock, and the whole against a real server."""

import json
import re
import socket
import statistics
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace

import pytest

from octavo.cli.bench import traffic
from octavo.cli.bench.serve_options import TrafficOptions
from octavo.cli.main import main
from tests.support.server import running_server

PATIENCE_SECONDS = 30
DONE = b"data: [DONE]\n\n"


def event(**content):
    return f"data: {json.dumps(content)}\n\n".encode()


def text(words, ending=None):
    return event(choices=[{"text": words, "finish_reason": ending}])


def delta(ending=None, **content):
    return event(choices=[{"delta": content, "finish_reason": ending}])


def usage(inputs, outputs, **more):
    return event(choices=[], usage={"prompt_tokens": inputs, "completion_tokens": outputs, **more})


WHOLE = [(1, text("a", "length") + usage(4, 1) + DONE)]


class Mock(ThreadingHTTPServer):
    """Answers each request with the next script: a status, a function, or a list of (seconds to pass, bytes)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scripts, self.bodies, self.headers, self.listing_statuses = [], [], [], []
        self.now, self.clock_was_read = 100.0, threading.Event()

    def clock(self):
        now = self.now
        self.clock_was_read.set()
        return now


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        statuses = self.server.listing_statuses
        listing = {"data": [{"id": "../a model", "root": self.server.tokenizer}]}
        self.answer(statuses.pop(0) if statuses else 200, json.dumps(listing).encode())

    def do_POST(self):
        mock = self.server
        mock.bodies.append({"route": self.path, **json.loads(self.rfile.read(int(self.headers["content-length"])))})
        mock.headers.append(self.headers)
        script = mock.scripts.pop(0) if mock.scripts else WHOLE
        if isinstance(script, int):
            self.answer(script, b"no \x1b[2Jroom")
        elif callable(script):
            script(self)
        else:
            self.answer(200)
            for seconds, data in script:
                # The clock stands until the client has stamped this chunk.
                mock.now += seconds
                mock.clock_was_read.clear()
                self.wfile.write(data)
                mock.clock_was_read.wait(PATIENCE_SECONDS)


@pytest.fixture
def mock(monkeypatch, tiny_llama):
    for name in ("OPENAI_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with Mock() as server:
        server.tokenizer = tiny_llama
        server.command = ["bench", "serve", f"--port={server.server_port}", "--input-len=4", "--disable-tqdm"]
        monkeypatch.setattr(traffic, "perf_counter", server.clock)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(mock, tmp_path):
    def run(scripts, *flags, status=0):
        mock.scripts, path = list(scripts), tmp_path / "result.json"
        own = ["--max-concurrency=1", f"--num-prompts={len(scripts)}", f"--output-json={path}", "--save-detailed"]
        assert main([*mock.command, *own, *flags]) == status
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    return run


def test_figures_follow_from_the_chunks_times_and_the_usage(bench, capsys):
    halves = text("é")[:20], text("é")[20:].replace(b"\n", b"\r\n")
    scripts = [
        # Five tokens in three chunks, the first with no text yet. The ending and the usage are no tokens.
        [(0.5, text("")), (0.1, text("abcd")), (0.3, text("e")), (0.1, text("", "length")), (0.2, usage(7, 5) + DONE)],
        [(0.1, b": ping\n\n"), (0.1, halves[0]), (0.1, halves[1]), (0.2, text("g", "length") + usage(9, 2))],
        [(0.3, text("", "stop") + usage(4, 1, prompt_tokens_details={"cached_tokens": 2}) + DONE)],
    ]
    result = bench(scripts, "--metric-percentiles=25,99.9,99", "--no-ignore-eos")
    expected = {
        "duration": 2,
        "completed": 3,
        "failed": 0,
        "max_concurrent_requests": 1,
        "request_throughput": 1.5,
        "total_input_tokens": 20,
        "total_cached_tokens": 2,
        "total_output_tokens": 8,
        "max_output_tokens_per_s": 5,
        "input_throughput": 10,
        "output_throughput": 4,
        "total_token_throughput": 14,
        "mean_ttft_ms": 1100 / 3,
        "median_ttft_ms": 300,
        "p99_ttft_ms": 496,
        "p99.9_ttft_ms": 499.6,
        "median_itl_ms": 200,
        "p25_itl_ms": 150,
        "p99_itl_ms": 298,
        "std_itl_ms": statistics.pstdev([100, 300, 200]),
        "median_tpot_ms": (125 + 200) / 2,
        "median_decode_throughput": 1000 / 162.5,
        "mean_e2el_ms": 600,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert (result["generated_texts"], result["output_lens"]) == (["abcde", "ég", ""], [5, 2, 1])
    assert result["start_times"] == pytest.approx([0, 1.2, 1.7])
    table = " ".join(capsys.readouterr().out.split())
    assert "Output token throughput (tok/s) 4.00" in table
    assert "Mean Median Std P25 P99.9 P99 Time to first token (TTFT) 366.67 300.00 94.28 300.00 499.60 496.00" in table


def test_in_chat_the_role_is_no_token_and_reasoning_is(bench, mock):
    chunks = [
        delta(role="assistant", content=""),
        delta(reasoning="a"),
        delta(content="b"),
        delta("stop") + usage(9, 2),
    ]
    result = bench([[(0.25, chunk) for chunk in chunks]], "--backend=openai-chat")
    assert (result["ttfts"], result["itls"]) == ([0.5], [[0.25]])
    [body] = mock.bodies
    assert body["route"] == "/v1/chat/completions"
    assert isinstance(body["messages"][0]["content"], str)


def test_failures_are_counted_named_and_left_out_of_the_figures(bench, capsys):
    failures = {
        "HTTP 503: no [2Jroom": 503,
        "HTTP 307": 307,
        "before its last chunk": [(1, text("a") + usage(50, 50))],
        "no usage": [(1, text("a", "length") + DONE)],
        "out of memory": [(1, text("a") + event(error={"message": "out of memory"}) + usage(50, 50) + DONE)],
        "reason `abort`": [(1, text("a", "abort") + usage(50, 50) + DONE)],
        "not in OpenAI's format": [(1, b"data: [1]\n\n" + WHOLE[0][1])],
        "no token": [(1, usage(50, 0) + DONE)],
        "Disconnected": lambda handler: None,
    }
    result = bench([*failures.values(), WHOLE], status=1)
    for words, error in zip(failures, result["errors"][:-1], strict=True):
        assert words in error
    assert [result[key] for key in ("completed", "failed", "total_input_tokens", "duration")] == [1, 9, 4, 7]
    assert (result["median_ttft_ms"], result["median_itl_ms"]) == (1000, None)
    assert "9 of the 10 requests failed:\n  1 x HTTP 503" in capsys.readouterr().err


def test_a_silent_server_times_out_and_a_failed_warm_up_ends_the_run(bench, mock, capsys):
    result = bench([lambda handler: handler.rfile.read()], "--request-timeout-sec=0.05", status=1)
    assert (result["errors"], result["output_throughput"]) == (["The request timed out."], 0)
    mock.scripts, mock.bodies = [401], []
    assert main([*mock.command, "--num-warmups=1"]) == 1
    assert "1 of the 1 warm-up requests failed" in capsys.readouterr().err
    assert len(mock.bodies) == 1


def test_requests_carry_the_flags_and_warm_ups_share_only_the_prefix(bench, mock, caplog):
    flags = "--random-prefix-len=16 --output-len=3 --temperature=0.7 --top-k=50 --min-p=0 --num-warmups=1"
    more = "--api-key=secret --header=X-Run=a=b --extra-body.cache_prompt false --served-model-name=other"
    result = bench([WHOLE] * 2, *flags.split(), *more.split())
    assert (result["completed"], result["duration"]) == (2, 2)
    prompts = [body.pop("prompt") for body in mock.bodies]
    assert [len(prompt) for prompt in prompts] == [20] * 3
    assert (len({tuple(prompt[:16]) for prompt in prompts}), len({tuple(prompt) for prompt in prompts})) == (1, 3)
    assert mock.bodies[-1] == {
        "route": "/v1/completions",
        "model": "other",
        "max_tokens": 3,
        "ignore_eos": True,
        "cache_prompt": False,
        "temperature": 0.7,
        "top_k": 50,
        "min_p": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (mock.headers[-1]["authorization"], mock.headers[-1]["x-run"]) == ("Bearer secret", "a=b")
    assert "2 replies are shorter than was asked" in caplog.text


def test_the_limit_on_concurrency_is_reached_and_kept(bench, mock):
    together, lock = threading.Barrier(3), threading.Lock()

    def in_threes(handler):
        together.wait(PATIENCE_SECONDS)
        with lock:
            mock.now += 1
        handler.answer(200, WHOLE[0][1])

    result = bench([in_threes] * 6, "--max-concurrency=3")
    assert (result["completed"], result["max_concurrent_requests"]) == (6, 3)


def test_requests_wait_for_their_arrival(bench, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    # For this module alone, since a server that other tests share sleeps on its own thread.
    monkeypatch.setattr(traffic, "asyncio", SimpleNamespace(**{**vars(traffic.asyncio), "sleep": sleep}))
    assert bench([WHOLE] * 3, "--request-rate=4", "--burstiness=inf")["request_rate"] == 4
    # The clock stands, so each wait is from the start.
    assert [seconds for seconds in waits if seconds] == [0.25, 0.5]


@pytest.mark.parametrize("burstiness", [0.25, 1, 16])
def test_arrivals_have_the_rate_and_a_gamma_distributions_spread(burstiness):
    options = TrafficOptions(request_rate=5, burstiness=burstiness)
    gaps = [later - earlier for earlier, later in pairwise(traffic.arrival_times(5000, options))]
    assert statistics.fmean(gaps) == pytest.approx(0.2)
    assert statistics.pstdev(gaps) == pytest.approx(0.2 / burstiness**0.5, rel=0.1)
    assert traffic.arrival_times(1, options) == [0]
    assert traffic.arrival_times(3, TrafficOptions(burstiness=burstiness)) == [0, 0, 0]


def test_result_files_are_named_appended_and_checked_first(mock, tmp_path, capsys):
    command = [*mock.command, "--num-prompts=1"]
    assert main([*command, f"--result-dir={tmp_path / 'new'}", "--metadata", "cpu=zen", "completed=9"]) == 0
    [path] = (tmp_path / "new").iterdir()
    assert re.fullmatch(r"openai-infqps-a_model-\d{8}-\d{6}\.json", path.name)
    assert main([*command, f"--result-filename={path}", "--append-result", "--label=second"]) == 0
    first, second = map(json.loads, path.read_text().splitlines())
    assert (first["cpu"], first["completed"], first["request_rate"], second["label"]) == ("zen", 1, "inf", "second")
    assert "ttfts" not in first
    assert main([*command, f"--output-json={tmp_path}"]) == 1
    assert "Cannot write" in capsys.readouterr().err
    assert len(mock.bodies) == 2


def test_it_waits_for_a_server_only_when_asked_to(mock, capsys, monkeypatch):
    monkeypatch.setattr(traffic, "_POLL_SECONDS", 0)
    mock.listing_statuses = [503, 503, 503]
    assert main([*mock.command, "--num-prompts=1"]) == 1
    assert "HTTP 503" in capsys.readouterr().err
    assert main([*mock.command, "--num-prompts=1", "--ready-check-timeout-sec=60"]) == 0
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", f"--port={silent.getsockname()[1]}"]) == 1
    assert "Cannot connect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--request-rate=0", "above 0"),
        ("--burstiness=nan", "above 0"),
        ("--random-range-ratio=1", "below 1"),
        ("--metric-percentiles=101", "0 to 100"),
        ("--percentile-metrics=ttfb", "ttft,tpot"),
        ("--backend=openai --endpoint=/v1/chat/completions", "does not go with"),
        ("--base-url=http://127.0.0.1", "both name"),
        ("--port=70000", "not a server's address"),
        ("--header=secret", "NAME=VALUE"),
        ("--api-key=a\x01b", "does not allow"),
        ("--dataset-path=a.json", "--input-len is not for the sharegpt dataset"),
        ("--random-input-len=5", "disagree"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(mock, capsys, flags, words):
    assert main([*mock.command, *flags.split()]) in (1, 2)
    assert words in capsys.readouterr().err
    assert not mock.bodies


@pytest.mark.slow
def test_it_agrees_with_a_real_servers_counters_and_loads_no_torch(tiny_llama, tmp_path, capsys, caplog):
    path = tmp_path / "result.json"
    with running_server(tiny_llama, "--num-threads=1", "--max-model-len=128", "--served-model-name=tiny") as server:
        command = ["bench", "serve", f"--base-url={server.url}/v1", f"--output-json={path}", "--num-prompts=6"]
        load = [*command, "--random-input-len=40", "--random-output-len=12", "--max-concurrency=4"]
        ran = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "octavo", *load], capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
        assert "aiohttp" in imported
        assert not imported & {"torch", "transformers", "fastapi"}
        results = [json.loads(path.read_text())]
        assert [results[0][f"total_{name}_tokens"] for name in ("input", "cached", "output")] == [240, 0, 72]
        assert 0 < results[0]["median_ttft_ms"] <= results[0]["p99_ttft_ms"] <= results[0]["p99_e2el_ms"]
        for flags in ([], ["--text-prompts"], ["--endpoint=/v1/chat/completions", "--request-rate=500"]):
            assert main([*load, *flags]) == 0
            results.append(json.loads(path.read_text()))
        assert caplog.text.count("had 6 of the prompts in its cache") == 1
        with urllib.request.urlopen(f"{server.url}/metrics") as response:
            metrics = response.read().decode()
        for counter, key in [("prompt", "total_input_tokens"), ("generation", "total_output_tokens")]:
            counted = re.search(rf"^vllm:{counter}_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1]
            assert float(counted) == sum(result[key] for result in results)
        assert main([*command, "--input-len=200"]) == 1
        assert re.search("6 x HTTP 400.*maximum context length", capsys.readouterr().err)
