"""What a client sees of the limits on texts, templates and constraints."""

import httpx2
import pytest

from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process

HUGE = "the work " * 600_000
HELLO = [{"role": "user", "content": "Hello"}]
LONG_CHAT = {"messages": [{"role": "user", "content": HUGE}]}
DEEP = {"type": "object", "properties": {"a": {"items": {"items": {"items": {}}}}}}
CHAIN = "start: r0\n" + "".join(f'r{n}: r{n + 1} | "x"\n' for n in range(20_000)) + 'r20000: "a"'


@pytest.fixture(scope="module")
def post(tiny_llama):
    engine = AsyncLLM.from_engine_args(EngineArgs(str(tiny_llama), num_threads=1, max_schema_depth=5))
    with served_in_process(engine, served_model_name=["tiny"], trust_request_chat_template=True) as served:
        yield lambda path, body: httpx2.post(served.url + path, json={"model": "tiny", **body}, timeout=120)
    engine.shutdown()


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/completions", {"prompt": HUGE}, "maximum context length"),
        ("/v1/chat/completions", LONG_CHAT, "maximum context length"),
        ("/v1/responses", {"input": HUGE}, "maximum context length"),
        ("/v1/messages", {**LONG_CHAT, "max_tokens": 1}, "maximum context length"),
        ("/tokenize", {"prompt": HUGE}, "--max-prompt-chars"),
        ("/v1/messages/count_tokens", LONG_CHAT, "--max-prompt-chars"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template": "{{ 'a' * 10**10 }}"}, "was stopped"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot"),
        ("/v1/chat/completions", {"messages": HELLO, "guided_json": DEEP}, "--max-schema-depth"),
        ("/v1/completions", {"prompt": "a", "guided_grammar": CHAIN}, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_refusal_is_a_400_that_reads_little(post, tokenized_chars, path, body, words):
    reply = post(path, body)
    assert reply.status_code == 400 and words in reply.text
    assert sum(tokenized_chars) < 100_000


def test_a_huge_prompt_can_be_truncated(post):
    reply = post("/v1/completions", {"prompt": HUGE, "truncate_prompt_tokens": 9, "max_tokens": 1})
    assert reply.json()["usage"]["prompt_tokens"] == 9
