"""Tool calls and reasoning over HTTP. Where the model must choose, a script forces its tokens."""

import dataclasses
import json

import anthropic
import pytest

from octavo.text.reply_plan import ReplyPlan
from tests.support.app import served_in_process
from tests.support.calls import HELLO, chat, refused


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "parameters": {**parameters, "additionalProperties": False}}


FUNCTIONS = [function("set_volume", level={"enum": [3, 7]}), function("get_time")]
TOOLS = [{"type": "function", "function": entry} for entry in FUNCTIONS]
CALLS = [("set_volume", {"level": 7}), ("get_time", {})]
HERMES = "\n".join(
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>" for name, arguments in CALLS
)
THOUGHT = "<think>Louder.</think>"


@pytest.fixture(scope="module")
def parsing(tiny):
    with served_in_process(tiny.engine, tool_call_parser="hermes", reasoning_parser="qwen3") as running:
        yield running


@pytest.fixture
def say(tiny, monkeypatch):
    """Makes the model prefer a text and then its end, wherever a constraint allows them."""
    prepare, tokenizer = tiny.engine.prepare, tiny.engine.text_tokenizer

    def script(text):
        token_ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]

        def prefer(made, logits):
            if len(made) < len(token_ids):
                logits[token_ids[len(made)]] += 1000
            return logits

        def prepare_with_script(prompt, params, *others):
            return prepare(prompt, dataclasses.replace(params, logits_processors=[prefer]), *others)

        monkeypatch.setattr(tiny.engine, "prepare", prepare_with_script)

    return script


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def both_ways(server, **fields):
    """Each choice unstreamed, and as the client itself joins it from a stream."""
    request = {"model": "", "messages": HELLO, "temperature": 0, "max_tokens": 300, **fields}
    with server.client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    return [*server.client.chat.completions.create(**request).choices, *streamed.choices]


def test_parallel_calls_keep_their_endings_in_each_choice(parsing, say):
    say(THOUGHT + "On it." + HERMES)
    choices = both_ways(parsing, tools=TOOLS, n=2, temperature=1)
    assert len(choices) == 4
    for choice in choices:
        message = choice.message
        assert calls_of(choice) == CALLS
        assert (choice.finish_reason, message.content.strip()) == ("tool_calls", "On it.")
        assert message.reasoning == message.reasoning_content == "Louder."
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 8


def test_choices_that_limit_calls(parsing, say):
    say(HERMES)
    for choice in both_ways(parsing, tools=TOOLS, parallel_tool_calls=False):
        assert calls_of(choice) == CALLS[:1]
    for choice in both_ways(parsing, tools=TOOLS, tool_choice="none"):
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (HERMES, None, "stop")
    assert chat(parsing, tools=TOOLS, max_tokens=55).choices[0].finish_reason == "length"


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "set_volume"}}])
def test_forced_call_and_its_round_trip_need_no_flag(tiny, tool_choice):
    tools = TOOLS if tool_choice != "required" else TOOLS[:1]
    streamed, whole = reversed(both_ways(tiny, tools=tools, tool_choice=tool_choice, parallel_tool_calls=False))
    assert calls_of(whole) == calls_of(streamed)
    assert calls_of(whole) in ([("set_volume", {"level": 3})], [("set_volume", {"level": 7})])
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "It is loud now"}
    reply = chat(tiny, [*HELLO, whole.message, result], tools=tools, max_tokens=1, return_token_ids=True)
    after_question = tiny.engine.text_tokenizer.decode(reply.prompt_token_ids).rpartition("Hello")[2]
    assert 0 <= after_question.find("set_volume") < after_question.find("It is loud now")


ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ANSWER}}}, '{"name": "a"}'),
        ({"extra_body": {"guided_regex": "<to+"}}, "<too"),
    ],
)
def test_a_constraint_admits_calls_or_an_answer(parsing, say, constraint, answer):
    say(THOUGHT + HERMES)
    for choice in both_ways(parsing, tools=TOOLS, **constraint):
        assert (choice.finish_reason, calls_of(choice), choice.message.reasoning) == ("tool_calls", CALLS, "Louder.")
    say(answer)
    for choice in both_ways(parsing, tools=TOOLS, **constraint):
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", answer, None)


@pytest.mark.parametrize("stream", [False, True])
def test_a_constraint_admits_calls_on_the_other_protocols(parsing, say, stream):
    say(HERMES)
    form = {"type": "json_schema", "schema": ANSWER}
    request = {"model": "", "input": "Hi", "text": {"format": {**form, "name": "a"}}, "stream": stream}
    reply = parsing.client.responses.create(tools=[{"type": "function", **entry} for entry in FUNCTIONS], **request)
    output = (list(reply)[-1].response if stream else reply).output
    assert [(item.name, json.loads(item.arguments)) for item in output] == CALLS
    tools = [{"name": entry["name"], "input_schema": entry["parameters"]} for entry in FUNCTIONS]
    request = {"model": "", "messages": HELLO, "max_tokens": 200, "tools": tools, "output_config": {"format": form}}
    with anthropic.Anthropic(base_url=parsing.url, api_key="unused") as client:
        if stream:
            with client.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**request)
    assert [(block.name, block.input) for block in message.content] == CALLS


def test_an_answer_is_clean_where_the_markers_are_special_tokens(tiny, say, monkeypatch):
    say("yes")
    monkeypatch.setattr(ReplyPlan, "keeps_special_tokens", True)
    assert chat(tiny, tools=TOOLS, guided_choice=["yes"]).choices[0].message.content == "yes"


def test_older_function_form(tiny, parsing, say):
    say(HERMES)
    (choice,) = chat(parsing, functions=FUNCTIONS).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("function_call", *CALLS[0])
    pieces = [chunk.choices[0].delta.function_call for chunk in chat(parsing, functions=FUNCTIONS, stream=True)]
    assert "".join(piece.arguments for piece in pieces if piece) == call.arguments
    messages = [*HELLO, choice.message, {"role": "function", "name": call.name, "content": "It is loud now"}]
    reply = chat(tiny, messages, functions=FUNCTIONS, function_call={"name": "get_time"}, return_token_ids=True)
    assert reply.choices[0].message.function_call.name == "get_time"
    after_question = parsing.engine.text_tokenizer.decode(reply.prompt_token_ids).rpartition("Hello")[2]
    assert 0 <= after_question.find("set_volume") < after_question.find("It is loud now")


def test_reasoning_is_counted_may_be_hidden_and_comes_before_a_constraint(parsing, say):
    say(THOUGHT + "yes")
    count = len(parsing.engine.text_tokenizer.encode(THOUGHT, add_special_tokens=False))
    reply = chat(parsing, guided_choice=["yes", "no"])
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == ("Louder.", "yes")
    *chunks, last = chat(parsing, stream=True, include_reasoning=False, stream_options={"include_usage": True})
    assert "Louder" not in "".join(str(chunk) for chunk in chunks)
    assert not any(hasattr(chunk.choices[0].delta, "reasoning") for chunk in chunks)
    for usage in (reply.usage, last.usage):
        assert usage.completion_tokens_details.reasoning_tokens == count
    assert chat(parsing, include_reasoning=False).choices[0].message.reasoning is None
    say("<thin ice")
    assert chat(parsing).usage.completion_tokens_details.reasoning_tokens == 0


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tool_choice": "required"}, "tools"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"functions": FUNCTIONS, "function_call": {"name": "other"}}, "function_call"),
        ({"functions": FUNCTIONS, "tools": TOOLS}, "functions"),
        ({"functions": [{}]}, "functions"),
        ({"functions": [function("f", a={"pattern": "("})], "function_call": {"name": "f"}}, "functions"),
    ],
)
def test_bad_tools_are_refused(tiny, fields, field):
    with refused(field, field):
        chat(tiny, max_tokens=1, **fields)
