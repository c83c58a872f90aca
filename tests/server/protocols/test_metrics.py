import logging
import re
import threading
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from octavo import AsyncLLM
from octavo.server.admin import metrics_log
from octavo.server.admin.metrics_totals import Histogram
from octavo.server.app import build_app
from tests.engine.fake_model import fake_parts
from tests.support.app import registry_of
from tests.support.waiting import wait_until

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"


def scrape(served):
    """Each sample of vLLM's, by its name and its bucket or finish reason."""
    status, text = served.fetch("/metrics")
    assert status == 200
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples if family.name.startswith("vllm:") else ():
            assert (sample.labels["model_name"], sample.labels["engine"]) == (served.name, "0")
            detail = next(filter(None, map(sample.labels.get, ("le", "finished_reason", "reason", "position"))), None)
            key = sample.name.removeprefix("vllm:") + (f"[{detail}]" if detail else "")
            assert key not in values
            values[key] = sample.value
    return values


def test_counts_agree_with_what_the_client_was_told(served):
    before = scrape(served)
    fields = {"model": "tiny", "prompt": list(range(3, 43)), "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    first, second = (served.openai.completions.create(**fields, n=n).usage for n in (1, 2))
    after = scrape(served)
    rise = {name: value - before[name] for name, value in after.items()}
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in (first, second))
    assert cached > 0
    # Accepted draft tokens come with the token before them.
    gap_count = 3 * 4 - rise["spec_decode_num_accepted_tokens_total"]
    expected = {
        "prompt_tokens_total": 80,
        "prompt_tokens_cached_total": cached,
        "generation_tokens_total": first.completion_tokens + second.completion_tokens,
        "request_success_total[length]": 3,
        "request_success_total[stop]": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": gap_count,
        "time_per_output_token_seconds_count": gap_count,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_bucket[20.0]": 0,
        "request_prompt_tokens_bucket[50.0]": 2,
        "request_prompt_tokens_bucket[+Inf]": 2,
        "request_prefill_kv_computed_tokens_sum": 80 - cached,
        "request_generation_tokens_sum": 15,
        "request_max_num_generation_tokens_sum": 10,
        "request_params_max_tokens_sum": 10,
        "request_params_n_sum": 3,
        "iteration_tokens_total_sum": 80 - cached + 15,
    }
    assert {name: rise[name] for name in expected} == expected
    assert cached <= rise["prefix_cache_hits_total"] < rise["prefix_cache_queries_total"]
    queue, prefill, decode, inference = (
        rise[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode", "inference")
    )
    assert queue >= 0
    assert prefill + decode == pytest.approx(inference)
    assert rise["request_time_per_output_token_seconds_sum"] == pytest.approx(decode / 4)
    assert 0 < decode < rise["e2e_request_latency_seconds_sum"]


def test_value_on_a_bound_is_in_that_bucket():
    histogram = Histogram([1, 2], "")
    histogram.add(0, 1, 1.5, 2, 9)
    assert (histogram.counts, histogram.total) == ([2, 2, 1], 13.5)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HI}),
        (CHAT, {"messages": HI, "n": 3}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": HI, "max_tokens": 49_000}),
    ],
)
@pytest.mark.slow
def test_work_ends_when_the_client_leaves(served, path, fields, stream):
    def wait_for_load(running, waiting):
        def has_load():
            now = scrape(served)
            return (now["num_requests_running"], now["num_requests_waiting"]) == (running, waiting)

        wait_until(has_load)

    count = fields.get("n", 1)
    body = {**fields, "stream": stream, "ignore_eos": True}
    before = scrape(served)
    with served.send(path, body):
        wait_for_load(count, 0)
        busy = scrape(served)
        assert busy["gpu_cache_usage_perc"] == busy["kv_cache_usage_perc"] > 0
    wait_for_load(0, 0)
    with served.send(CHAT, {"messages": HI, "n": 3, "ignore_eos": True}):
        wait_for_load(3, 0)
        with served.send(path, body):
            wait_for_load(3, count)
        wait_for_load(3, 0)
    wait_for_load(0, 0)
    aborted = "request_success_total[abort]"
    wait_until(lambda: scrape(served)[aborted] == before[aborted] + 2 * count + 3)
    wait_until(lambda: scrape(served)["kv_cache_usage_perc"] == 0)
    assert scrape(served)["e2e_request_latency_seconds_count"] == before["e2e_request_latency_seconds_count"]


@pytest.mark.parametrize(("is_disabled", "is_stopped"), [(False, False), (True, False), (False, True)])
def test_throughput_is_logged_only_while_there_is_traffic(monkeypatch, caplog, is_disabled, is_stopped):
    # The servers of other tests still log, from their own threads.
    timers, thread = [], threading.get_ident()

    class Timer(threading.Timer):
        def start(self):
            if threading.get_ident() == thread:
                timers.append(lambda: self.function(*self.args))
            else:
                super().start()

    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(metrics_log, "threading", SimpleNamespace(Timer=Timer, Lock=threading.Lock))
    monkeypatch.setattr(metrics_log, "time", clock)
    caplog.set_level(logging.INFO, "octavo")
    builder, stepped, _ = fake_parts("abcd$", disable_log_stats=is_disabled)
    engine = AsyncLLM(builder, stepped)
    # The test takes the steps itself.
    engine.shutdown()
    monkeypatch.setattr(AsyncLLM, "is_stopped", is_stopped)
    build_app(registry_of(engine))
    assert not timers
    stepped.add_request(builder.from_prompt("x" * 20, None, "a"))
    while stepped.has_work:
        stepped.step()
    assert len(timers) == (0 if is_disabled else 1)
    clock.monotonic = lambda: 10.0
    while timers:
        timers.pop()()
    text = "\n".join(record.getMessage() for record in caplog.records if record.thread == thread)
    rates = re.findall(r"prompt throughput: (\S+) tokens/s, Avg generation throughput: (\S+) tokens/s", text)
    assert rates == ([] if is_disabled or is_stopped else [("2.0", "0.5")])
