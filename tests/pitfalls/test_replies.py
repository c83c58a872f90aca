"""What a reply must hold, and what it must not."""

import json

import httpx2
import pytest
from transformers import AutoTokenizer

from octavo import LLM, SamplingParams
from tests.support.calls import HELLO, chat, complete
from tests.support.server import PATIENCE_SECONDS


def test_each_streamed_choice_finishes_once_and_the_stream_ends_once(served):
    body = {"messages": HELLO, "n": 3, "stream": True, "temperature": 1, "max_tokens": 12}
    text = httpx2.post(f"{served.url}/v1/chat/completions", json=body, timeout=PATIENCE_SECONDS).text
    *events, done = (event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n"))
    assert (done, "[DONE]" in events) == ("[DONE]", False)
    reasons = {}
    for event in events:
        for choice in json.loads(event)["choices"]:
            reasons.setdefault(choice["index"], []).append(choice["finish_reason"])
    assert sorted(reasons) == [0, 1, 2]
    for *earlier, last in reasons.values():
        assert (any(earlier), last in ("stop", "length")) == (False, True)


@pytest.mark.parametrize(("max_tokens", "stream"), [(0, False), (3, True)])
def test_a_scored_prompt_is_echoed_once(served, model_with_bos, max_tokens, stream):
    prompt = "Snow is white"
    reply = complete(served, prompt, stream, echo=True, logprobs=1, max_tokens=max_tokens)
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    continuation = complete(served, prompt, max_tokens=max_tokens).choices[0].text if max_tokens else ""
    assert "".join(part.text for part in parts) == prompt + continuation
    first, *others = [logprob for part in parts for logprob in part.logprobs.token_logprobs]
    assert 1 + len(others) == len(AutoTokenizer.from_pretrained(model_with_bos).encode(prompt)) + max_tokens
    assert first is None
    assert all(logprob < 0 for logprob in others)
    assert stream or reply.usage.completion_tokens == 0


def test_streamed_arguments_are_whole_even_when_empty(served, steer):
    calls = [("set_volume", '{"level":7}'), ("get_time", "{}")]
    text = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {value}}}\n</tool_call>' for name, value in calls)
    script = served.engine.text_tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)

    def dictate(made, logits):
        logits[script[min(len(made), len(script) - 1)]] += 1000
        return logits

    steer(dictate)
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name, _ in calls]
    whole = [call.function.arguments for call in chat(served, tools=tools).choices[0].message.tool_calls]
    streamed = ["", ""]
    for chunk in chat(served, tools=tools, stream=True):
        for piece in chunk.choices[0].delta.tool_calls or ():
            streamed[piece.index] += piece.function.arguments
    assert list(map(json.loads, streamed)) == list(map(json.loads, whole)) == [{"level": 7}, {}]


def test_a_chat_has_one_bos_in_python_and_over_http(served, model_with_bos):
    tokenizer = AutoTokenizer.from_pretrained(model_with_bos)
    assert tokenizer.encode("") == [tokenizer.bos_token_id], "there must be a second BOS to leave out"
    expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert expected.count(tokenizer.bos_token_id) == 1
    assert chat(served, max_tokens=1, return_token_ids=True).prompt_token_ids == expected
    with LLM(model_with_bos, num_threads=1) as llm:
        (output,) = llm.chat(HELLO, SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids == expected


@pytest.fixture(scope="module")
def real(serving, smollm2):
    with serving(smollm2, max_model_len=512) as running:
        yield running


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "text", "finish_reason"),
    [
        ("1 2 3 4", 16, " 5 6", "stop"),
        # The limit comes while " 7 8" is held back.
        ("1 2 3 4", 8, " 5 6 7 8", "length"),
        # The space after " 7" is held back with it, and then no 8 comes.
        ("1 3 5", 4, " 7 9", "length"),
    ],
)
@pytest.mark.slow
def test_the_start_of_a_stop_string_is_sent_only_if_the_rest_never_comes(real, prompt, max_tokens, text, finish_reason):
    fields = {"stop": [" 7 8 9"], "max_tokens": max_tokens}
    (whole,) = complete(real, prompt, **fields).choices
    parts = [chunk.choices[0] for chunk in complete(real, prompt, stream=True, **fields)]
    assert "".join(part.text for part in parts) == whole.text == text
    assert parts[-1].finish_reason == whole.finish_reason == finish_reason


@pytest.mark.slow
def test_a_model_that_loves_newlines_still_closes_its_object(real):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (newline,) = real.engine.text_tokenizer.encode("\n", add_special_tokens=False)
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    (choice,) = chat(real, response_format=response_format, logit_bias={newline: 100}, max_tokens=200).choices
    assert "\n\n" in choice.message.content, "the bias must have had its way"
    assert isinstance(json.loads(choice.message.content)["ok"], bool)
    assert choice.finish_reason == "stop"
