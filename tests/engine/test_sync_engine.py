import tracemalloc
from types import SimpleNamespace

import pytest

from octavo import SamplingParams
from octavo.engine.output_processor import Completion
from octavo.engine.output_queue import OutputQueue
from octavo.outputs import Logprob
from octavo.sampling_params import RequestOutputKind
from octavo.scheduler import sequence
from octavo.scheduler.block_hashes import hash_block
from octavo.text.tokenizer.detokenizer import OutputText
from tests.engine.fake_model import END, fake_parts, ids


def run(parts, *all_params):
    builder, engine, executor = parts
    for number, params in enumerate(all_params):
        engine.add_request(builder.from_prompt("hi", params, str(number)))
    outputs = []
    while engine.has_work:
        outputs += engine.step()
    assert not engine.has_unfinished_requests()
    assert (engine.stats().cache_usage, executor.admissions) == (0, {})
    return outputs


def endings(outputs):
    return {o.request_id: [c.finish_reason for c in o.outputs] for o in outputs if o.finished}


@pytest.mark.parametrize("tokens_a_step", [1, 3])
@pytest.mark.parametrize("kind", RequestOutputKind)
@pytest.mark.parametrize(
    ("values", "text", "tokens", "finish_reason", "stop_reason"),
    [
        ({}, "abcabd", "abcabd$", "stop", None),
        ({"max_tokens": 2}, "ab", "ab", "length", None),
        ({"ignore_eos": True, "max_tokens": 8}, "abcabd$x", "abcabd$x", "length", None),
        ({"ignore_eos": True, "stop_token_ids": ids("x")}, "abcabd$", "abcabd$x", "stop", ord("x")),
        ({"stop_token_ids": ids("c"), "include_stop_str_in_output": True}, "abc", "abc", "stop", ord("c")),
        ({"stop": "abd"}, "abc", "abcabd", "stop", "abd"),
        ({"stop": "ab", "max_tokens": 2}, "", "ab", "stop", "ab"),
        ({"stop": "ab", "min_tokens": 2}, "abc", "abcab", "stop", "ab"),
        ({"stop": "abd", "max_tokens": 5}, "abcab", "abcab", "length", None),
        ({"stop": "bd!"}, "abcabd", "abcabd$", "stop", None),
        ({"detokenize": False}, "", "abcabd$", "stop", None),
    ],
)
def test_how_an_output_ends(values, text, tokens, finish_reason, stop_reason, kind, tokens_a_step):
    parts = fake_parts("abcabd$xy")
    parts[2].outcomes.extend([tokens_a_step] * 20)
    outputs = run(parts, SamplingParams(output_kind=kind, logprobs=0, **values))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    pieces = [output.outputs[0] for output in outputs]
    if kind is RequestOutputKind.CUMULATIVE:
        assert all(text.startswith(piece.text) for piece in pieces)
        assert len({len(piece.token_ids) for piece in pieces}) == len(pieces)
        pieces = pieces[-1:]
    assert "".join(piece.text for piece in pieces) == text
    assert [token_id for piece in pieces for token_id in piece.token_ids] == ids(tokens)
    assert [next(iter(entries)) for piece in pieces for entries in piece.logprobs] == ids(tokens)
    assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == (finish_reason, stop_reason)
    assert outputs[-1].metrics.num_generation_tokens == len(tokens)


def test_logprobs_and_metrics():
    output = run(fake_parts("a$"), SamplingParams(logprobs=2))[-1]
    likeliest = {0: Logprob(-0.25, 1, "\x00"), 1: Logprob(-0.5, 2, "\x01")}
    assert output.outputs[0].logprobs == [
        {ord("a"): Logprob(-8.0, 99, "a"), **likeliest},
        {END: Logprob(-8.0, 99, "$"), **likeliest},
    ]
    assert output.outputs[0].cumulative_logprob == -16.0
    metrics = output.metrics
    assert 0 < metrics.queued_ts <= metrics.scheduled_ts <= metrics.first_token_ts <= metrics.last_token_ts


def test_each_of_n_completions_has_the_next_seed():
    together = run(fake_parts(), SamplingParams(n=3, seed=5))[-1].outputs
    alone = [run(fake_parts(), SamplingParams(seed=seed))[-1].outputs[0].text for seed in (5, 6, 7)]
    assert [(completion.index, completion.text) for completion in together] == list(enumerate(alone))
    assert len(set(alone)) == 3


def test_unseeded_requests_follow_the_engine_s_seed():
    def texts(seed):
        outputs = run(fake_parts(seed=seed), SamplingParams(), SamplingParams())
        return [output.outputs[0].text for output in outputs if output.finished]

    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2)}) == 4


def test_deltas_end_each_completion_once_and_merge_to_the_whole():
    values = {"n": 3, "seed": 1, "stop": ["a", "e"], "max_tokens": 40, "logprobs": 1}
    whole = run(fake_parts(), SamplingParams(**values))[-1].outputs
    assert len({len(completion.token_ids) for completion in whole}) > 1
    parts, params = fake_parts(), SamplingParams(output_kind=RequestOutputKind.DELTA, **values)
    deltas = run(parts, params)
    assert sorted(c.index for delta in deltas for c in delta.outputs if c.finished()) == [0, 1, 2]
    output_queue = OutputQueue([parts[0].from_prompt("hi", params, "0")], print)
    for delta in deltas:
        output_queue.put(delta)
    (merged,) = output_queue.take()
    assert (merged.outputs, merged.finished) == (whole, True)


def test_a_fault_in_one_request_s_text_ends_that_request_alone(monkeypatch):
    append = OutputText.append
    monkeypatch.setattr(OutputText, "append", lambda s, t, **k: 1 / 0 if s._stops else append(s, t, **k))
    outputs = run(fake_parts(), SamplingParams(n=2, stop="!"), SamplingParams())
    assert endings(outputs) == {"0": ["error", "error"], "1": ["length"]}
    assert "ZeroDivisionError" in outputs[0].outputs[0].stop_reason


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_fault_in_one_request_s_output_ends_that_request_alone(monkeypatch, kind):
    report = Completion.report
    monkeypatch.setattr(Completion, "report", lambda self: 1 / 0 if self._params.n == 2 else report(self))
    outputs = run(fake_parts(), SamplingParams(n=2, output_kind=kind), SamplingParams())
    assert endings(outputs) == {"0": ["error", "error"], "1": ["length"]}


def test_a_fault_in_the_metrics_ends_no_request(caplog):
    parts = fake_parts()
    parts[1].observers.append(SimpleNamespace(step_ended=lambda record: 1 / 0, request_ended=lambda record: 1 / 0))
    assert endings(run(parts, SamplingParams(max_tokens=2))) == {"0": ["length"]}
    assert "metrics failed" in caplog.text


def test_a_call_of_many_prompts_takes_turns_with_later_calls():
    builder, engine, _ = fake_parts()
    order = []

    def call(name, count):
        for index in range(count):
            engine.add_request(builder.from_prompt("hi", SamplingParams(max_tokens=1), f"{name}{index}"), index)

    def step():
        order.extend(output.request_id for output in engine.step())

    call("first", 400)
    while len(order) < 200:
        step()
    call("small", 1)
    call("second", 100)
    while engine.has_work:
        step()
    assert order.index("small0") < 230
    assert order.index("first250") < order.index("second99") < order.index("first350")
    assert [name for name in order if name.startswith("first")] == [f"first{index}" for index in range(400)]


@pytest.mark.parametrize(("prompt_count", "n"), [(1, 100), (100, 1), (4, 4)])
def test_a_call_of_many_long_answers_does_not_stall_a_later_call(prompt_count, n):
    builder, engine, _ = fake_parts()
    params = SamplingParams(n=n, temperature=1, max_tokens=100)
    for index in range(prompt_count):
        engine.add_request(builder.from_prompt("hi", params, f"large{index}"), index)
    for _ in range(5):
        engine.step()
    for name in "ab":
        engine.add_request(builder.from_prompt("hi", SamplingParams(max_tokens=2), name))
    assert endings([output for _ in range(12) for output in engine.step()]) == {"a": ["length"], "b": ["length"]}


def test_the_answers_of_large_calls_take_turns_with_a_later_call():
    builder, engine, _ = fake_parts()
    for name in "ab":
        engine.add_request(builder.from_prompt("hi", SamplingParams(n=400, temperature=1, max_tokens=3), name))
    engine.step()
    engine.add_request(builder.from_prompt("hi", SamplingParams(max_tokens=1), "small"))
    assert endings([output for _ in range(50) for output in engine.step()]) == {"small": ["length"]}


def test_unread_deltas_are_kept_in_few_objects():
    params = SamplingParams(max_tokens=250, logprobs=0, output_kind=RequestOutputKind.DELTA)
    parts = fake_parts()
    output_queue = OutputQueue([parts[0].from_prompt("hi", params, "0")], print)
    for delta in run(parts, params):
        output_queue.put(delta)
    assert len(output_queue._unread["0"]) < 64
    assert output_queue.take()[0].outputs == run(fake_parts(), SamplingParams(max_tokens=250, logprobs=0))[-1].outputs


def test_one_failed_completion_fails_its_request_alone():
    parts = fake_parts()
    parts[2].outcomes.append("The logits are not numbers.")
    outputs = run(parts, SamplingParams(n=2), SamplingParams())
    assert endings(outputs) == {"0": ["error", "error"], "1": ["length"]}


@pytest.mark.parametrize("step_count", [0, 2])
def test_abort_returns_what_was_made(step_count):
    builder, engine, _ = parts = fake_parts("abc")
    engine.add_request(builder.from_prompt("hi", None, "id"))
    for _ in range(step_count):
        engine.step()
    (completion,) = engine.abort_request("id").outputs
    assert (completion.text, completion.finish_reason) == ("abc"[:step_count], "abort")
    assert (engine.abort_request("id"), run(parts)) == (None, [])


def test_the_sequences_of_a_request_hash_its_prompt_once(monkeypatch):
    hashed = []
    monkeypatch.setattr(sequence, "hash_block", lambda *parts: hashed.append(parts) or hash_block(*parts))
    builder, engine, _ = parts = fake_parts()
    engine.add_request(builder.from_prompt("a" * 200, SamplingParams(n=20, max_tokens=1), "id"))
    run(parts)
    assert 0 < len(hashed) == len(set(map(repr, hashed)))


def test_a_finished_sequence_keeps_no_copy_of_the_prompt_or_the_stop_strings():
    stops = [f"{number}{'z' * 1000}" for number in range(16)]
    builder, engine, _ = fake_parts()
    engine.add_request(builder.from_prompt("a" * 200, SamplingParams(n=100, max_tokens=2, stop=stops), "id"))
    tracemalloc.start()
    try:
        while not (outputs := engine.step()) or sum(c.finish_reason is not None for c in outputs[0].outputs) < 50:
            pass
        finished = [c.sequence for c in engine._requests["id"].completions if c.finish_reason]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len({id(each.token_ids) for each in finished}) == 1
    assert held < len(finished) * sum(map(len, stops)) / 2
