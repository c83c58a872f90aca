"""Each limit of the HTTP server, at its edge and past it."""

import json
import select

import pytest
from PIL import Image

from octavo import AsyncLLM, EngineArgs
from octavo.cli.command_line import UsageError
from octavo.cli.main import main, parse
from octavo.errors import ConfigurationError
from octavo.server.admission.limits import Limits
from tests.engine.fake_model import fake_parts
from tests.support.admission import (
    GENERATING,
    HELLO,
    TOKENIZING,
    Hold,
    admission,
    ask,
    assert_refused,
    connect,
    finish,
    is_idle,
    start,
)
from tests.support.app import served_in_process
from tests.support.images import data_url, question
from tests.support.pooling_models import save_pooling_model
from tests.support.waiting import wait_until

COMPLETIONS = "/v1/completions"
EVERY_PATH = [*GENERATING, *TOKENIZING, "/v1/embeddings", "/score", "/rerank", "/v1/load_lora_adapter"]
BODY_BYTES = 50_000


@pytest.fixture(scope="module")
def shared(tiny):
    counts = {"max_n": 4, "max_prompts": 6, "max_stop_strings": 2, "max_bad_words": 3, "max_stop_len": 5}
    shape = {"max_body_bytes": BODY_BYTES, "max_json_depth": 6, "max_json_values": 100}
    with served_in_process(tiny.engine, max_num_queued_reqs=3, **shape, **counts) as running:
        yield running


@pytest.fixture
def served(shared):
    yield shared
    wait_until(lambda: is_idle(shared))
    assert ask(shared, COMPLETIONS, GENERATING[COMPLETIONS]).status == 200


def padded(length, **fields):
    return json.dumps({**GENERATING[COMPLETIONS], **fields}).encode().ljust(length)


def promise(served, path, length):
    connection = connect(served)
    connection.putrequest("POST", path)
    connection.putheader("Content-Type", "application/json")
    connection.putheader("Content-Length", str(length))
    connection.endheaders()
    return connection


@pytest.mark.parametrize("path", EVERY_PATH)
def test_every_route_refuses_a_body_past_a_limit_in_its_own_form(served, path):
    error = assert_refused(finish(promise(served, path, BODY_BYTES + 1)), path, 413, "--max-body-bytes")
    assert error["type"] == ("request_too_large" if "messages" in path else "Content Too Large")
    assert_refused(ask(served, path, b'{"a":' * 7), path, 400, "--max-json-depth")
    assert_refused(ask(served, path, {"a": [[]] * 100}), path, 400, "--max-json-values")
    assert_refused(ask(served, path, {"guided_json": json.dumps([[]] * 400)}), path, 400, "--max-json-values")
    assert_refused(ask(served, path, b'{"a": "\xed\xa0\xbe"}'), path, 400, "UTF-8")
    assert_refused(ask(served, path, b'{"tools": [{"a": NaN}]}'), path, 400, "NaN")


def test_a_body_at_the_limits_is_taken(served):
    assert ask(served, COMPLETIONS, padded(BODY_BYTES)).status == 200
    assert ask(served, COMPLETIONS, iter([padded(BODY_BYTES - 1), b" "])).status == 200
    assert ask(served, COMPLETIONS, padded(0, other=[[[[["[" * 9]]]]], prompt=[5] * 700)).status == 200


def test_chunks_are_refused_while_they_arrive(served):
    connection = connect(served)
    connection.putrequest("POST", COMPLETIONS)
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders()
    connection.send(b"%x\r\n%s\r\n" % (BODY_BYTES + 1, padded(BODY_BYTES + 1)))
    assert_refused(finish(connection), COMPLETIONS, 413, "--max-body-bytes")


def test_a_client_that_reads_only_after_it_has_sent_all_gets_its_refusal(served):
    assert_refused(ask(served, COMPLETIONS, padded(30_000_000)), COMPLETIONS, 413, "--max-body-bytes")


@pytest.mark.parametrize(("path", "trickles"), [(COMPLETIONS, True), ("/v1/messages", False)])
@pytest.mark.slow
def test_a_body_that_trickles_or_stops_times_out(tiny, path, trickles):
    with served_in_process(tiny.engine, client_timeout=0.5) as served:
        connection = promise(served, path, 10_000_000)
        # Bytes that came early buy no time for later.
        connection.send(b" " * 5_000_000)
        while trickles and not select.select([connection.sock], [], [], 0.05)[0]:
            connection.send(b" ")
        assert_refused(finish(connection), path, 408, "--client-timeout")
        assert is_idle(served)


@pytest.mark.parametrize(
    ("taken", "refused", "field", "words"),
    [
        ({"n": 4}, {"n": 5}, "n", "--max-n"),
        ({"best_of": 4}, {"best_of": 10**400}, "best_of", "--max-n"),
        ({"prompt": ["a"] * 6}, {"prompt": [[5]] * 7}, "prompt", "--max-prompts"),
        ({"prompt": ["a"] * 3, "n": 2}, {"prompt": ["a"] * 3, "n": 2, "best_of": 3}, "best_of", "--max-prompts"),
        ({"stop": ["a", "b"]}, {"stop": ["a", "b", "c"]}, "stop", "--max-stop-strings"),
        ({"stop": "a" * 5}, {"stop": "a" * 6}, "stop", "--max-stop-len"),
        ({"stop_token_ids": [5, 6]}, {"stop_token_ids": [5, 6, 7]}, "stop_token_ids", "--max-stop-strings"),
        ({"bad_words": ["a"] * 3}, {"bad_words": ["a"] * 4}, "bad_words", "--max-bad-words"),
        ({"bad_words": ["a" * 5]}, {"bad_words": ["a" * 6]}, "bad_words", "--max-stop-len"),
        ({"allowed_token_ids": [5] * 509}, {"allowed_token_ids": [5] * 510}, "allowed_token_ids", "vocabulary"),
        ({"cache_salt": "a" * 1024}, {"cache_salt": "a" * 1025}, "cache_salt", "1024"),
    ],
)
def test_counts_and_lists(served, taken, refused, field, words):
    assert ask(served, COMPLETIONS, padded(0, **taken)).status == 200
    reply = ask(served, COMPLETIONS, padded(0, stream=True, **refused))
    assert assert_refused(reply, COMPLETIONS, 400, words)["param"] == field


def test_a_limit_names_the_field_of_the_protocol(served):
    body = {**GENERATING["/v1/messages"], "stop_sequences": ["a", "b", "c"]}
    assert_refused(ask(served, "/v1/messages", body), "/v1/messages", 400, "`stop_sequences` has 3")


def test_a_full_queue_refuses_before_any_work_and_leaves_the_rest_open(served, monkeypatch):
    before = admission(served).rejections["max_num_queued_reqs"]
    with Hold(monkeypatch, served.engine, "prepare") as hold:
        first = start(served, COMPLETIONS, padded(0, n=2))
        wait_until(lambda: len(hold.calls) == 1)
        assert_refused(ask(served, COMPLETIONS, padded(0, prompt=["a", "b"])), COMPLETIONS, 503, "queued-reqs")
        second = start(served, COMPLETIONS, padded(0))
        wait_until(lambda: len(hold.calls) == 2)
        for path, body in GENERATING.items():
            reply = ask(served, path, {**body, "stream": True})
            assert_refused(reply, path, 503, "--max-num-queued-reqs")
            assert (reply.headers["Retry-After"], reply.headers["Connection"]) == ("1", None)
        assert finish(promise(served, COMPLETIONS, BODY_BYTES)).status == 503
        for path, body in {**TOKENIZING, "/health": None, "/v1/models": None}.items():
            assert ask(served, path, body).status == 200
        assert f'reason="max_num_queued_reqs"}} {before + 7}.0' in ask(served, "/metrics").text
        assert len(hold.calls) == 2
    assert finish(first).status == finish(second).status == 200


def test_a_client_that_waits_for_each_answer_fits_a_queue_of_one(tiny):
    with served_in_process(tiny.engine, max_num_queued_reqs=1) as served:
        for stream in (False, True) * 10:
            assert ask(served, COMPLETIONS, padded(0, stream=stream, n=2)).status == 200


def test_bodies_tokens_and_replies_share_one_memory(tiny):
    with served_in_process(tiny.engine, max_queued_bytes=1_000_000) as served:
        unfinished = promise(served, COMPLETIONS, 900_000)
        # A promise alone holds nothing.
        assert ask(served, COMPLETIONS, padded(600_000)).status == 200
        unfinished.send(b" " * 600_000)
        wait_until(lambda: admission(served).bytes == 600_000)
        for body in (
            padded(150_000, user="🦜"),
            padded(600_000),
            iter([padded(600_000)]),
            padded(0, prompt=["a" * 2000] * 8),
        ):
            assert_refused(ask(served, COMPLETIONS, body), COMPLETIONS, 503, "--max-queued-bytes")
        assert ask(served, COMPLETIONS, padded(0)).status == 200
        unfinished.close()
        wait_until(lambda: is_idle(served))
        assert ask(served, COMPLETIONS, padded(0, prompt=["a" * 2000] * 8)).status == 200
        # Trying these again would not help.
        for fields in ({"prompt": ["a" * 2000] * 20}, {"prompt": "a" * 2000, "echo": True, "n": 100}):
            assert_refused(ask(served, COMPLETIONS, padded(0, **fields)), COMPLETIONS, 413, "--max-queued-bytes")
        echoing = {"messages": [{"role": "assistant", "content": "a" * 9000}], "echo": True, "n": 100}
        reply = ask(served, "/invocations", {**echoing, "truncate_prompt_tokens": 9, "max_tokens": 1})
        assert_refused(reply, COMPLETIONS, 413, "--max-queued-bytes")
        assert is_idle(served)


def test_an_image_counts_with_its_pixels(tiny_vision_model):
    engine = AsyncLLM.from_engine_args(EngineArgs(str(tiny_vision_model("qwen2_vl")), num_threads=1))
    body = {"messages": question(data_url(Image.new("RGB", (224, 224)))), "max_tokens": 1}
    for max_bytes, status in [(200_000, 413), (20_000_000, 200)]:
        with served_in_process(engine, max_queued_bytes=max_bytes) as served:
            assert ask(served, "/v1/chat/completions", body).status == status
    engine.shutdown()


def test_output_counts_until_it_is_sent(tiny):
    long = {"max_tokens": 400, "ignore_eos": True, "logprobs": 20}
    with served_in_process(tiny.engine, max_queued_bytes=1_000_000) as served:
        assert_refused(ask(served, COMPLETIONS, padded(0, **long)), COMPLETIONS, 413, "--max-queued-bytes")
        wait_until(lambda: is_idle(served))
        assert ask(served, COMPLETIONS, padded(0, **{**long, "logprobs": None})).status == 200


def test_a_stream_is_charged_only_for_what_it_has_not_sent():
    builder, core, executor = fake_parts()
    engine = AsyncLLM(builder, core)
    with served_in_process(engine, max_queued_bytes=200_000) as served:
        # However slow this machine, the engine stays near the reader.
        executor.before_step = lambda step: wait_until(lambda: admission(served).bytes < 100_000, 30)
        stream = served.client.completions.create(model="fake", prompt="hi", max_tokens=200, logprobs=20, stream=True)
        assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in stream) == 200
    engine.shutdown()


def test_a_grammar_counts_by_its_compiled_size(tiny):
    rules = range(1500)
    grammar = f"start: {' '.join(f'r{n}' for n in rules)}\n" + "".join(f'r{n}: "word{n}"\n' for n in rules)
    with served_in_process(tiny.engine, max_queued_bytes=3_000_000) as served:
        assert ask(served, COMPLETIONS, padded(0, guided_regex="[a-z]+")).status == 200
        reply = ask(served, COMPLETIONS, padded(0, guided_grammar=grammar))
        assert_refused(reply, COMPLETIONS, 413, "--max-queued-bytes")


def test_inputs_and_documents_count_like_prompts(tmp_path, monkeypatch):
    save_pooling_model(tmp_path)
    engine = AsyncLLM.from_engine_args(EngineArgs(str(tmp_path), num_threads=1, runner="pooling"))
    with served_in_process(engine, max_prompts=3, max_num_queued_reqs=4) as served:
        for path, field, body in [
            ("/v1/embeddings", "input", {}),
            ("/score", "text_2", {"text_1": "a"}),
            ("/rerank", "documents", {"query": "a"}),
        ]:
            assert ask(served, path, {**body, field: ["a"] * 3}).status == 200
            reply = ask(served, path, {**body, field: ["a"] * 4})
            assert assert_refused(reply, path, 400, "--max-prompts")["param"] == field
        with Hold(monkeypatch, engine.pooling, "embed") as hold:
            first = start(served, "/v1/embeddings", {"input": ["a"] * 3})
            wait_until(lambda: hold.calls)
            assert ask(served, "/v1/embeddings", {"input": ["a"] * 2}).status == 503
        assert finish(first).status == 200
        assert is_idle(served)
    engine.shutdown()


def test_the_defaults_take_a_long_conversation_and_refuse_floods(tiny):
    assert ask(tiny, "/tokenize", {"messages": HELLO * 2000, "other": ["A" * 4_000_000] * 10}).status == 200
    assert_refused(ask(tiny, COMPLETIONS, b'{"prompt": [' + b"[]," * 5_000_000), COMPLETIONS, 400, "--max-json-values")
    deepest = json.loads("[" * 252 + "]" * 252)
    body = {"input": "a", "max_output_tokens": 1, "text": {"other": deepest}, "other": " " * 200_000}
    assert json.loads(ask(tiny, "/v1/responses", body).text)["text"]["other"] == deepest


def test_a_depth_limit_beyond_pythons_own_still_refuses(tiny):
    with served_in_process(tiny.engine, max_json_depth=10**6) as served:
        assert_refused(ask(served, COMPLETIONS, b"[" * 400_000), COMPLETIONS, 400, "nested too deeply")


def test_flags_and_vllms_variables(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "8")
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "4")
    flags = ["--max-body-bytes", "2M", "--max-stop-strings", "9", "--max-num-queued-reqs", "7"]
    limits = parse(["serve", "m", *flags]).build(Limits)
    assert (limits.max_body_bytes, limits.max_n, limits.max_stop_strings) == (2**21, 8, 9)
    assert limits.max_num_queued_reqs == 7
    assert "no effect" not in caplog.text
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "many")
    with pytest.raises(ConfigurationError, match="VLLM_MAX_N_SEQUENCES"):
        Limits()
    # A batch has no limits, and says so.
    for flag in ("--max-n", "--client-timeout"):
        with pytest.raises(UsageError, match="no flag"):
            parse(["run-batch", "m", flag, "1"])
    parse(["run-batch", "m", "--max-num-queued-reqs", "1"])
    EngineArgs("m", max_num_queued_reqs=1)
    assert caplog.text.count("max_num_queued_reqs has no effect") == 2


def test_a_batch_has_no_limits_but_depth(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "1")
    bodies = [padded(0, n=2).decode()] * 3 + ['{"prompt": "a", "other": ' + "[" * 900 + "]" * 900 + "}"]
    lines = [f'{{"custom_id": {at}, "url": "{COMPLETIONS}", "body": {body}}}' for at, body in enumerate(bodies)]
    (tmp_path / "in").write_text("\n".join(lines))
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert not main(["run-batch", tiny_llama, *files, "--num-threads", "1", "--max-num-queued-reqs", "1"])
    errors = [json.loads(line)["error"] for line in (tmp_path / "out").read_text().splitlines()]
    assert errors[:3] == [None] * 3
    assert "nested too deeply" in errors[3]["message"]


def test_the_docs_can_be_turned_off(tiny):
    with served_in_process(tiny.engine, disable_fastapi_docs=True) as served:
        assert ask(served, "/docs").status == ask(served, "/openapi.json").status == 404
