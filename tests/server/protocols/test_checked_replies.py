"""What a client sees of a forced call whose schema says more than the grammar."""

import json

import openai
import pytest

SCHEMA = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}, "required": ["ids"]}
QUESTION = [{"role": "user", "content": "Which?"}]
BODIES = {
    "/v1/chat/completions": {
        "messages": QUESTION,
        "tools": [{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}],
        "tool_choice": "required",
    },
    "/v1/responses": {
        "input": QUESTION,
        "tools": [{"type": "function", "name": "pick", "parameters": SCHEMA}],
        "tool_choice": "required",
    },
    "/v1/messages": {
        "messages": QUESTION,
        "tools": [{"name": "pick", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "max_tokens": 200,
    },
}


def script(ids):
    return f'<tool_call>{{"name": "pick", "arguments": {{"ids": {ids}}}}}</tool_call>'


@pytest.fixture
def served(served, monkeypatch):
    """The script's tokens need not be those that the grammar would force, so the check alone is under test."""
    prepare = served.engine.prepare

    def prepare_without_grammar(prompt, params, *others):
        params.structured_outputs = None
        return prepare(prompt, params, *others)

    monkeypatch.setattr(served.engine, "prepare", prepare_without_grammar)
    return served


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_bad_call_is_an_error_and_none_of_it_is_sent(served, path, stream):
    body = {"model": "tiny", "stream": stream, **BODIES[path]}
    served.script = script([7001, 7002])
    status, text = served.fetch(path, body)
    assert status == 200 and "7002" in text and "do not fit" not in text
    served.script = script([7001, 7001])
    status, text = served.fetch(path, body)
    assert status == (200 if stream else 500) and "do not fit `uniqueItems`" in text and "[7001" not in text


def test_a_call_that_is_cut_off_is_left_out(served):
    served.script, request = script(list(range(100))), {"model": "tiny", **BODIES["/v1/chat/completions"]}
    (choice,) = served.openai.chat.completions.create(**request, max_tokens=90).choices
    assert (choice.finish_reason, choice.message.tool_calls or None) == ("length", None)
    served.script = script([1, 2])
    (choice,) = served.openai.chat.completions.create(**request).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {"ids": [1, 2]}
    served.script = script([1, 1])
    with pytest.raises(openai.APIError, match="'pick'"):
        list(served.openai.chat.completions.create(**request, stream=True))
