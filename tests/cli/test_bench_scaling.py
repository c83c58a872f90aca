import itertools
import json

import pytest

from octavo.cli.bench import scaling, stepped_loads
from octavo.cli.main import main


@pytest.fixture
def bench(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "_LEAST_PROBE_BYTES", 4 << 20)
    monkeypatch.setattr(scaling, "_PROBE_BYTES_PER_THREAD", 0)

    def run(flags):
        path = tmp_path / "result.json"
        common = f"--output-json={path} --input-len 40 --batch-size 5 --seconds 0"
        status = main(["bench", "scaling", tiny_llama, *common.split(), *flags.split()])
        return json.loads(path.read_text()) if status == 0 else status

    return run


def test_the_curve_counts_only_the_timed_tokens(bench, monkeypatch, capsys):
    # Each step takes a second, so the decoding loads need a second round of requests.
    monkeypatch.setattr(stepped_loads, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(scaling, "_OUTPUT_LEN", 3)
    monkeypatch.setattr("octavo.ops.cpu._native.read_bandwidth", lambda *_: 7e9)
    assert bench("--num-threads 3 --seconds 3")["curve"] == [
        {"threads": count, "single": 1, "batch": 5, "prefill": 40, "read_bandwidth": 7} for count in (1, 2, 3)
    ]
    assert "Batch (tok/s) 5.00 5.00 5.00" in " ".join(capsys.readouterr().out.split())


def test_the_bandwidth_is_measured(bench):
    [point] = bench("--thread-counts 2")["curve"]
    assert point["threads"] == 2 and point["read_bandwidth"] > 0


def test_an_estimate_adds_up_what_it_counted(bench):
    estimates = bench("--estimate-threads 2 64 --memory-bandwidth 0.001 --join-microseconds 500")["estimates"]
    for name, tokens in {"single": 1, "batch": 5, "prefill": 40}.items():
        few, many = estimates[name]
        assert 0 == few["narrow_joins"] < many["narrow_joins"] <= many["joins"] < many["tasks"]
        for step in (few, many):
            milliseconds = step["serial_native_ms"] + step["serial_python_ms"] + step["parallel_ms"] + step["joins"] / 2
            assert step["throughput"] == pytest.approx(1000 * tokens / milliseconds)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp 2", "one process"),
        ("--speculation", "without speculation"),
        ("--backend reference", "cpu back end"),
        ("--thread-counts 0", "from 1"),
        ("--thread-counts 1 --estimate-threads 2", "Give one"),
        ("--thread-counts 1 --num-threads 2", "Drop it"),
        ("--memory-bandwidth 9", "--estimate-threads"),
        ("--max-num-seqs 4", "--max-num-seqs"),
        ("--max-model-len 64", "does not fit the context of 64"),
    ],
)
def test_what_it_cannot_measure_is_refused(bench, capsys, flags, words):
    assert bench(flags) in (1, 2)
    assert words in capsys.readouterr().err
