"""What one request can do to the others: hold the event loop or the threads, leave, or fail."""

import gc
import json
import logging
import threading
import weakref

import pytest

from octavo import AsyncLLM, EngineArgs
from octavo.engine.thread_pools import THREAD_COUNTS
from octavo.errors import GenerationError
from octavo.server.http import request_context, responses
from octavo.server.openai.blocks import BlockReply
from octavo.server.openai.bodies import ChatBody
from octavo.server.openai.replies import ChatReply, OpenAIReply
from octavo.server.serving import served_model
from octavo.server.serving.generation import Delta, Generation
from tests.support.admission import (
    GENERATING,
    HELLO,
    TOKENIZING,
    Hold,
    admission,
    ask,
    assert_refused,
    is_idle,
    start,
)
from tests.support.app import served_in_process
from tests.support.pooling_models import save_pooling_model
from tests.support.waiting import wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LARGE = {"user": " " * 40_000}
SLOW_THREADS = THREAD_COUNTS["slow"]
PRIVATE = "a private prompt"


@pytest.fixture
def served(tiny):
    yield tiny
    wait_until(lambda: is_idle(tiny))


@pytest.fixture
def runs(served, monkeypatch):
    """The requests of each call that reaches the engine."""
    calls, run = [], served.engine.run
    monkeypatch.setattr(served.engine, "run", lambda requests: calls.append(requests) or run(requests))
    return calls


def note_threads(monkeypatch, *targets):
    threads = {}

    def note(owner, name):
        original = getattr(owner, name)

        def noting(*arguments):
            threads.setdefault(name, threading.current_thread().name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, noting)

    for target in targets:
        note(*target)
    return threads


@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_large_body_is_read_on_a_thread(served, monkeypatch, is_large):
    steps = [(request_context, name) for name in ("check_shape", "parse_object", "validate_body")]
    steps += [(ChatBody, "to_call"), (served_model, "take_images"), (ChatReply, "__init__")]
    threads = note_threads(monkeypatch, *steps)
    assert ask(served, CHAT, {**GENERATING[CHAT], **(LARGE if is_large else {})}).status == 200
    assert [name == "octavo-http" for name in threads.values()] == [not is_large] * len(steps)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": "a é" * 100, "echo": True, "logprobs": 20}),
        (CHAT, {"messages": HELLO * 20, "prompt_logprobs": 20}),
        ("/v1/responses", {"metadata": {"a": "é" * 200_000}}),
    ],
)
def test_a_large_reply_is_written_on_a_thread_and_reads_the_same(served, monkeypatch, path, fields, stream):
    def fetch():
        reply = ask(served, path, {**GENERATING[path], **fields, "temperature": 0, "stream": stream})
        assert reply.status == 200
        lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")] if stream else [reply.text]
        varying = {"id", "item_id", "created", "created_at", "completed_at", "usage"}
        return [
            json.loads(line, object_hook=lambda part: {k: part[k] for k in part.keys() - varying}) for line in lines
        ]

    one_token = {"max_output_tokens" if "responses" in path else "max_tokens": 1}
    fields = fields | one_token
    method = "chunk" if stream else "body"
    threads = note_threads(monkeypatch, (Generation, "parse"), (OpenAIReply, method), (BlockReply, method))
    large = fetch()
    assert [name.rpartition("_")[0] for name in threads.values()] == ["octavo-json"] * 2
    threads.clear()
    monkeypatch.setattr(responses, "SMALL_REPLY_VALUES", 10**9)
    assert fetch() == large
    assert threads["parse"] == "octavo-http"


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_plain_chunk_is_what_the_encoder_would_write(served, monkeypatch, path):
    async def events(generation):
        for text in ("a", '"%s\u2028é'):
            yield Delta(0, text, [5], None, None, None)

    def last_choice(**fields):
        *_, last, _, _ = ask(served, path, {**GENERATING[path], "stream": True, **fields}).text.split("\n\n")
        assert last.isascii()
        return json.loads(last.removeprefix("data: "))["choices"][0]

    monkeypatch.setattr(Generation, "events", events)
    assert {**last_choice(), "token_ids": [5]} == last_choice(return_token_ids=True)


@pytest.mark.parametrize("slow", [{"guided_regex": "a+"}, {"prompt": ["slow"] * 40}, LARGE])
def test_slow_preparing_holds_up_no_plain_request_and_ends_with_its_clients(served, monkeypatch, runs, slow):
    body = {"prompt": "slow", "max_tokens": 1, **slow}
    with Hold(monkeypatch, served.engine, "prepare", lambda form, *_: form["prompt"] == "slow") as hold:
        clients = [start(served, COMPLETIONS, body) for _ in range(40)]
        wait_until(lambda: len(hold.calls) >= 1 and admission(served).sequences >= 40)
        for path, plain in {**GENERATING, **TOKENIZING}.items():
            assert ask(served, path, plain).status == 200
        for client in clients:
            client.close()
        wait_until(lambda: is_idle(served))
        runs.clear()
    # This comes after all that was waiting for the same threads.
    assert ask(served, COMPLETIONS, {**body, "prompt": ["a"] * 40}).status == 200
    assert len(hold.calls) <= THREAD_COUNTS["large" if slow is LARGE else "slow"]
    assert len(runs) == 1


def test_large_constraints_hold_up_no_long_chat(served, monkeypatch):
    with Hold(monkeypatch, served.engine, "prepare", lambda form, *_: form["prompt"] == "slow") as hold:
        clients = [start(served, COMPLETIONS, {"prompt": "slow", "guided_regex": "a+", **LARGE}) for _ in range(12)]
        wait_until(lambda: len(hold.calls) == SLOW_THREADS)
        assert ask(served, CHAT, {**GENERATING[CHAT], **LARGE}).status == 200
        assert len(hold.calls) == SLOW_THREADS
        for client in clients:
            client.close()


@pytest.mark.parametrize(
    ("pool", "fields"), [("large", LARGE), ("huge", {"user": " " * 5_000_000}), ("slow", {"guided_regex": "a+"})]
)
@pytest.mark.slow
def test_a_full_pool_holds_up_no_small_request_with_a_large_reply(served, monkeypatch, pool, fields):
    with Hold(monkeypatch, served.engine, "prepare", lambda form, *_: form["prompt"] == "slow") as hold:
        clients = [start(served, COMPLETIONS, {"prompt": "slow", **fields}) for _ in range(THREAD_COUNTS[pool])]
        wait_until(lambda: len(hold.calls) == len(clients))
        threads = note_threads(monkeypatch, (OpenAIReply, "body"))
        small = {"prompt": "a é" * 100, "echo": True, "logprobs": 20, "max_tokens": 1}
        assert ask(served, COMPLETIONS, small).status == 200
        assert threads["body"].startswith("octavo-json")
        for client in clients:
            client.close()


@pytest.mark.parametrize("path", GENERATING)
def test_a_client_that_leaves_during_preparing_never_reaches_the_engine(served, monkeypatch, runs, path):
    with Hold(monkeypatch, served.engine, "prepare") as hold:
        client = start(served, path, GENERATING[path])
        wait_until(lambda: hold.calls)
        client.close()
        wait_until(lambda: is_idle(served))
    assert ask(served, path, GENERATING[path]).status == 200
    assert len(runs) == 1


def test_a_client_that_leaves_ends_the_tokenising_of_its_inputs(tmp_path, monkeypatch):
    save_pooling_model(tmp_path)
    engine = AsyncLLM.from_engine_args(EngineArgs(str(tmp_path), num_threads=1, runner="pooling"))
    # Bodies this large are prepared one at a time.
    body = {"input": ["a"] * 5000, "user": " " * 5_000_000}
    with served_in_process(engine) as served:
        with Hold(monkeypatch, engine.text_tokenizer, "encode_all") as hold:
            client = start(served, "/v1/embeddings", body)
            wait_until(lambda: hold.calls)
            client.close()
            wait_until(lambda: is_idle(served))
        assert ask(served, "/v1/embeddings", {**body, "input": "a"}).status == 200
    engine.shutdown()
    assert len(hold.calls) == 2


def test_waiting_work_keeps_nothing_of_a_client_that_left(served, monkeypatch):
    bodies, to_call = weakref.WeakValueDictionary(), ChatBody.to_call
    monkeypatch.setattr(ChatBody, "to_call", lambda body: to_call(bodies.setdefault(id(body), body)))
    calls, count = weakref.WeakValueDictionary(), served_model._has_grammar_or_template
    monkeypatch.setattr(served_model, "_has_grammar_or_template", lambda call: count(calls.setdefault(id(call), call)))
    with Hold(monkeypatch, served.engine, "prepare") as hold:
        clients = [start(served, CHAT, {"messages": HELLO, "guided_regex": "a"}) for _ in range(12)]
        wait_until(lambda: len(hold.calls) == SLOW_THREADS and len(calls) == 12)
        for client in clients:
            client.close()
        wait_until(lambda: is_idle(served))
        wait_until(lambda: gc.collect() >= 0 and (len(bodies), len(calls)) == (0, SLOW_THREADS))


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"top_p": 0}, {"n": 10**6}, {"max_tokens": 10**6}])
@pytest.mark.parametrize("size", [{}, LARGE])
def test_a_body_is_freed_without_waiting_for_the_collector(served, monkeypatch, fields, size):
    bodies, to_call = [], ChatBody.to_call
    monkeypatch.setattr(ChatBody, "to_call", lambda body: bodies.append(weakref.ref(body)) or to_call(body))
    gc.disable()
    try:
        ask(served, CHAT, {**GENERATING[CHAT], **fields, **size})
        wait_until(lambda: bodies[0]() is None, 20)
    finally:
        gc.enable()


def test_the_prompts_of_a_call_share_their_settings_and_each_obeys_them(served, runs):
    body = {"prompt": ["a", "b", "c"], "guided_choice": ["yes", "no"], "logit_bias": {"5": 1}}
    choices = json.loads(ask(served, COMPLETIONS, body).text)["choices"]
    assert [choice["text"] in ("yes", "no") for choice in choices] == [True] * 3
    assert len({(id(request.params), id(request.rules)) for request in runs[0]}) == 1


class Panic(BaseException):
    """As a Rust library raises."""


def fail_with(kind):
    def fail(*arguments, **keywords):
        try:
            raise KeyError(PRIVATE)
        except KeyError as cause:
            raise kind(PRIVATE) from cause

    return fail


@pytest.mark.parametrize("path", GENERATING)
def test_a_fault_ends_its_request_alone_and_keeps_the_prompt_out_of_the_log(served, monkeypatch, caplog, path):
    faults = [(served.engine, "prepare", kind) for kind in (ValueError, StopIteration, Panic)]
    faults += [(request_context, "parse_object", ValueError), (Generation, "parse", ValueError)]
    for owner, name, kind in faults:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail_with(kind))
            reply = ask(served, path, GENERATING[path])
            assert_refused(reply, path, 500, "Its log")
            assert reply.headers["Connection"] is None
            assert "Its log" in ask(served, path, {**GENERATING[path], "stream": True}).text
    assert ask(served, path, GENERATING[path]).status == 200
    assert all(word in caplog.text for word in ("KeyError", "ValueError", "Panic", "in fail"))
    assert PRIVATE not in caplog.text
    caplog.set_level(logging.DEBUG, "octavo")
    monkeypatch.setattr(served.engine, "prepare", fail_with(ValueError))
    ask(served, path, GENERATING[path])
    assert PRIVATE in caplog.text


def test_a_stream_ends_with_an_error_even_if_writing_that_fails(served, monkeypatch):
    monkeypatch.setattr(BlockReply, "write", fail_with(ValueError))
    reply = ask(served, "/v1/responses", {"input": "a", "stream": True})
    assert json.loads(reply.text.partition("data: ")[2])["error"]["code"] == 500


def test_failures_do_not_show_what_the_engine_quotes(served, monkeypatch):
    def fail(requests):
        raise GenerationError(f"The model's step failed: OSError: {PRIVATE}")

    monkeypatch.setattr(served.engine, "run", fail)
    replies = [ask(served, COMPLETIONS, {"prompt": "a", "stream": stream}) for stream in (False, True)]
    assert all("step failed. The server's log" in reply.text for reply in replies)
    monkeypatch.setattr(served.engine._thread, "_stop_message", f"The engine has stopped: rank 1 on host:\n{PRIVATE}")
    for path, body in {"/health": None, "/ping": None, **GENERATING}.items():
        replies.append(ask(served, path, body))
        assert_refused(replies[-1], path, 503, "The engine has stopped. The server's log")
    assert not any(PRIVATE in reply.text or "host" in reply.text for reply in replies)


def test_a_request_that_leaves_itself_no_token_is_at_fault(served):
    body = {"prompt": "a", "guided_regex": "a", "allowed_token_ids": [5]}
    assert_refused(ask(served, COMPLETIONS, body), COMPLETIONS, 400, "no token")


def test_an_error_quotes_little_of_a_huge_field(served):
    reply = ask(served, COMPLETIONS, {"prompt": "a", "guided_" + "a" * 100_000: 1})
    assert_refused(reply, COMPLETIONS, 400, "cannot enforce")
    assert len(reply.text) < 1000
