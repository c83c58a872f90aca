"""What Claude Code, opencode and aider send, and the errors and events that they react to."""

import asyncio
import dataclasses
import json
import re
import threading

import anthropic
import openai
import pytest

from octavo.server.http import responses
from tests.support.server import PATIENCE_SECONDS

HI = [{"role": "user", "content": "Hi"}]
READ, GREP, FIND = ({"name": name, "input_schema": {"type": "object"}} for name in ("Read", "Grep", "Find"))
CHAT_TOOLS = [{"type": "function", "function": {"name": "Read", "parameters": {"type": "object"}}}]
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
NO_IMAGE = "[An image is left out. It cannot be shown to this model, which reads only text.]"


def ask(served, messages=HI, **fields):
    served.script = served.script or "Done"
    fields = {"model": "tiny", "max_tokens": 32_000, "messages": messages, **fields}
    with served.anthropic.beta.messages.stream(**fields) as stream:
        return stream.get_final_message()


def chat(served, messages=HI, **fields):
    served.script = served.script or "Done"
    return served.openai.chat.completions.create(model="tiny", messages=messages, **fields)


def with_result(content, *beside):
    call = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    return [*HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result, *beside]}]


def with_chat_result(content, arguments="{}"):
    call = {"id": "1", "type": "function", "function": {"name": "Read", "arguments": arguments}}
    return [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": content}]


def call_of(name):
    return f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'


@pytest.fixture
def short(served, monkeypatch):
    """As far as refusals go, its context is 1,100 tokens."""
    monkeypatch.setattr(served.engine, "config", dataclasses.replace(served.engine.config, max_model_len=1100))
    return served


def test_token_limit_is_an_upper_bound_on_every_protocol(served):
    assert ask(served, max_tokens=64_000).stop_reason == "end_turn"
    assert served.request.max_length == 50_000
    assert chat(served, max_completion_tokens=64_000).choices[0].finish_reason == "stop"
    assert served.openai.responses.create(model="tiny", input="Hi", max_output_tokens=64_000).output_text == "Done"


@pytest.mark.parametrize(
    ("length", "fields", "is_accepted"),
    [
        (76, {"max_tokens": 32_000}, True),
        (77, {"max_tokens": 32_000}, False),
        (200, {"max_tokens": 900}, True),
        (200, {"max_tokens": 901}, False),
        (10, {"max_tokens": 32_000, "min_tokens": 1091}, False),
        # It would leave one token of the prompt.
        (10, {"max_tokens": 60_000, "truncate_prompt_tokens": -1}, False),
    ],
)
def test_limit_that_does_not_fit_needs_1024_tokens_of_room(short, length, fields, is_accepted):
    short.script = "Done"
    status, text = short.fetch("/v1/completions", {"prompt": [50] * length, **fields})
    assert status == (200 if is_accepted else 400)
    assert is_accepted or "This model's maximum context length is 1100 tokens" in text


@pytest.mark.parametrize("characters", [100, 17_000])
def test_full_context_is_refused_in_the_words_on_which_agents_compact(short, characters):
    messages = [{"role": "user", "content": "龘" * characters}]
    count = short.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(short, messages)
    assert refusal.value.body["error"]["message"].startswith(f"prompt is too long: {count} tokens > 76 maximum")
    with pytest.raises(openai.BadRequestError, match=r"This model's maximum context length is \d+ tokens"):
        chat(short, messages, max_tokens=32_000, stream=True)


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (IMAGE, NO_IMAGE),
        (PDF, "[An attachment (application/pdf) is left out. This model cannot read it.]"),
        ({"type": "image", "source": {"type": "file", "file_id": "f"}}, "(a stored image) is left out"),
        ({"type": "browser_state"}, "(browser_state) is left out"),
        ({"type": "document", "title": "Note", "source": {"type": "text", "data": "Milk"}}, "Note\nMilk"),
        ({"type": "document", "source": {"type": "content", "content": [IMAGE]}}, NO_IMAGE),
        ({"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "C"}]}, "T\nS\nC"),
        ({"type": "tool_reference", "tool_name": "Gone"}, "The tool Gone is not available."),
    ],
)
def test_attachment_in_a_result_is_never_refused(served, block, shown):
    messages = with_result([{"type": "text", "text": "Here"}, block])
    ask(served, messages)
    assert re.search(rf"\[tool 1\]Here\n[^<]*{re.escape(shown)}", served.prompt)
    count = served.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens
    assert count == len(served.request.prompt_token_ids)


def test_attachment_beside_a_result_counts_as_the_tools(served):
    ask(served, with_result("Read.", PDF, IMAGE))
    assert served.prompt.endswith(f"This model cannot read it.]\n{NO_IMAGE}<|im_end|>[assistant]")


def test_attachments_in_a_result_on_chat(served):
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "AA=="}},
        {"type": "input_audio", "input_audio": {}},
    ]
    chat(served, with_chat_result(parts))
    assert re.findall(r"An (image|attachment \(.*?\))", served.prompt) == [
        "image",
        "attachment (a.pdf)",
        "attachment (input_audio)",
    ]


@pytest.mark.parametrize("block", [IMAGE, PDF])
def test_refusal_gives_the_clients_own_path(served, block):
    text = {"type": "text", "text": "See"}
    # One of these becomes two messages, and two become one.
    later = [{"role": "assistant", "content": "Yes"}, *HI, {"role": "user", "content": [text, block]}]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(served, with_result("A", text) + later)
    assert re.findall(r"messages\[[\w.\[\]]+", refusal.value.body["error"]["message"]) == ["messages[5].content[1]"]
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\]\.content\[0\]"):
        ask(served, [{"role": "user", "content": [block]}], system="Be brief.")


def test_deferred_tool_is_described_where_it_is_loaded(served):
    tools = [READ, {**GREP, "defer_loading": True}, {**FIND, "defer_loading": True}]
    ask(served, tools=tools)
    before = served.prompt
    assert "Read" in before
    assert "Grep" not in before
    served.script = call_of("Grep")
    reference = {"type": "tool_reference", "tool_name": "Grep"}
    assert ask(served, with_result([reference, reference]), tools=tools).content[0].name == "Grep"
    assert served.prompt.startswith(before)
    assert served.prompt.count('"name": "Grep"') == 1
    assert "Find" not in served.prompt


def test_tools_are_added_and_removed_in_the_conversation(served):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "Grep"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": FIND}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "Read"}},
    ]
    messages, tools = [*HI, {"role": "system", "content": changes}], [READ, {**GREP, "defer_loading": True}]
    for name in ("Grep", "Find"):
        served.script = call_of(name)
        forced = {"tool_choice": {"type": "tool", "name": name}, "thinking": {"type": "disabled"}}
        assert ask(served, messages, tools=tools, **forced).content[0].name == name
    assert re.search(r"(?s)\[system\]The tool Grep is now .*Find is now .*Read is not available", served.prompt)
    with pytest.raises(anthropic.BadRequestError, match="names 'Read'"):
        ask(served, messages, tools=tools, tool_choice={"type": "tool", "name": "Read"})


def test_deferred_tool_is_listed_if_nothing_else_would_show_it(served):
    tools, served.script = [READ, {**GREP, "defer_loading": True}], call_of("Grep")
    ask(served, tools=[*tools, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}])
    assert "Grep" in served.prompt
    ask(served, tools=tools, tool_choice={"type": "tool", "name": "Grep"}, max_tokens=1)
    assert "Grep" in served.prompt


def test_hosted_tool_is_left_out_unless_it_is_forced(served):
    searched = [{"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}}]
    searched += [{"type": "web_search_tool_result", "tool_use_id": "1", "content": []}, {"type": "text", "text": "No"}]
    ask(served, [*HI, {"role": "assistant", "content": searched}, *HI], tools=[SEARCH, READ])
    assert "Read" in served.prompt
    assert "web_search" not in served.prompt
    for tools, choice in ([SEARCH, READ], {"type": "tool", "name": "web_search"}), ([SEARCH], {"type": "any"}):
        with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\]\.type.*forces"):
            ask(served, tools=tools, tool_choice=choice)


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(served):
    tools = [{"type": "function", "function": {"name": name, "parameters": NO_ARGUMENTS}} for name in ("Read", "Grep")]

    def called(mode, name="Grep", **fields):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        fields |= {"tools": tools, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
        reply = served.openai.chat.completions.create(model="tiny", messages=HI, temperature=0, **fields)
        return [call.function.name for call in reply.choices[0].message.tool_calls or ()]

    assert called("required", parallel_tool_calls=False, reasoning_effort="none", max_tokens=200) == ["Grep"]
    served.script = call_of("Read") + call_of("Grep")
    assert called("auto") == ["Grep"]
    assert "Read" in served.prompt
    with pytest.raises(openai.BadRequestError, match="names 'Find'"):
        called("auto", "Find")


def test_system_message_can_expire_and_set_the_effort(served):
    passing = {"role": "system", "clear_at": "next_user_message"}
    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [*HI, {**passing, "content": "Old"}, {"role": "assistant", "content": "Yes"}, *HI]
    ask(served, [*messages, {**passing, "content": "New"}, effort], output_config={"effort": "high"})
    assert "Old" not in served.prompt
    assert served.prompt.endswith("[system]New<|im_end|>[assistant low]")


def test_hidden_thinking_comes_back_in_its_signature(served):
    served.script = "<think>Which file? 龘</think>" + call_of("Read")
    reply = ask(served, tools=[READ], thinking={"type": "adaptive", "display": "omitted"})
    assert reply.content[0].thinking == ""
    result = {"type": "tool_result", "tool_use_id": reply.content[1].id, "content": "A"}
    ask(served, [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}])
    assert f"[assistant]{served.script}" in served.prompt


def test_thinking_budget_ends_the_reasoning(served):
    # Left to itself, this model would repeat one letter for ever.
    (letter,) = served.engine.text_tokenizer.encode("a", add_special_tokens=False)
    body = {
        "logit_bias": {letter: 100},
        "max_tokens": 30,
        "messages": [*HI, {"role": "assistant", "content": "<think>"}],
    }
    _, text = served.fetch("/v1/messages", {**body, "thinking": {"type": "enabled", "budget_tokens": 5}})
    thinking, answer = json.loads(text)["content"]
    assert (thinking["thinking"], set(answer["text"])) == ("aaaaa", {"a"})
    with pytest.raises(anthropic.BadRequestError, match=r"thinking\.budget_tokens must"):
        ask(served, thinking={"type": "enabled", "budget_tokens": -2})


@pytest.mark.slow
def test_call_that_is_cut_off_anywhere_can_be_sent_back(served):
    script = '<think>a</think><tool_call>{"name": "Read", "arguments": {"p": ["\\ud83d\\ude00", 1]}}</tool_call>'
    length = len(served.engine.text_tokenizer.encode(script, add_special_tokens=False))
    served.script = script
    for limit in range(1, length, 3):
        message = chat(served, tools=CHAT_TOOLS, max_tokens=limit).choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": None} for call in message.tool_calls or ()]
        history = [*HI, message.model_dump(), *results, *HI]
        assert served.fetch("/tokenize", {"messages": history, "tools": CHAT_TOOLS})[0] == 200
        blocks = ask(served, tools=[READ], max_tokens=limit).content
        history = [*HI, {"role": "assistant", "content": blocks}, *HI]
        assert served.anthropic.messages.count_tokens(model="tiny", messages=history, tools=[READ]).input_tokens


@pytest.mark.parametrize("arguments", ['"cut', "[1]", "7", '{"p": "\\ud83d"}', '{"p": ' + "[" * 1500])
def test_arguments_that_are_no_object_are_shown_as_written(served, arguments):
    chat(served, with_chat_result(None, arguments), max_tokens=1)
    assert f"{json.dumps({'INVALID_JSON': arguments})}}}</tool_call><|im_end|>[tool 1]<|im_end|>" in served.prompt


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "reasoning", "text": "Hm"},
    ],
)
def test_thinking_part_is_the_messages_reasoning(served, part):
    messages = with_chat_result("A")
    messages[1]["content"] = [part, {"type": "text", "text": "On it."}]
    chat(served, messages)
    assert "[assistant]<think>Hm</think>On it.<tool_call>" in served.prompt


@pytest.fixture
def slow_start(served, monkeypatch):
    """The prompt takes until the test sets this event."""
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.002)
    started, run = threading.Event(), served.engine.run

    async def run_later(requests):
        await asyncio.to_thread(started.wait, PATIENCE_SECONDS)
        async for output in run(requests):
            await asyncio.sleep(0.003)
            yield output

    monkeypatch.setattr(served.engine, "run", run_later)
    yield started
    started.set()


@pytest.mark.parametrize(
    ("path", "body", "opening"),
    [
        ("/v1/chat/completions", {"messages": HI}, [": keep-alive"] * 3),
        ("/v1/completions", {"prompt": "Hi"}, [": keep-alive"] * 3),
        ("/v1/messages", {"messages": HI, "max_tokens": 9}, ["event: message_start", "event: ping", "event: ping"]),
    ],
)
def test_keep_alives_come_before_the_first_token(served, slow_start, path, body, opening):
    served.script = "Done"
    with served.send(path, {**body, "stream": True}) as connection:
        reply = connection.getresponse()
        lines = (line.decode().strip() for line in reply if line.startswith((b":", b"event")))
        assert [next(lines) for _ in opening] == opening
        slow_start.set()
        assert reply.read().decode().strip().endswith(("[DONE]", '"message_stop"}'))


def test_clients_read_a_stream_with_keep_alives(served, slow_start):
    threading.Timer(0.02, slow_start.set).start()
    served.script = "<think>Hm.</think>On it." + call_of("Read")
    message = ask(served, tools=[READ])
    assert [block.type for block in message.content][-3:] == ["thinking", "text", "tool_use"]
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(served.request.prompt_token_ids)
    chunks = chat(served, tools=CHAT_TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "On it."


@pytest.mark.parametrize(
    ("script", "blocks"),
    [("Done", ["text"]), ("<think>Hm.</think>" + call_of("Read"), ["text", "thinking", "tool_use"])],
)
def test_long_wait_has_more_than_pings(served, slow_start, script, blocks):
    served.script = script
    with served.anthropic.messages.stream(model="tiny", max_tokens=99, messages=HI, tools=[READ]) as stream:
        # The client drops pings.
        kinds = (event.type for event in stream if event.type != "text")
        opening = ["message_start", "content_block_start", "content_block_delta", "content_block_delta"]
        assert [next(kinds) for _ in opening] == opening
        slow_start.set()
        message = stream.get_final_message()
    assert [block.type for block in message.content] == blocks
    assert message.content[0].text == ("" if "<" in script else script)


def test_vllms_fields_are_null_unless_asked_for(served):
    reply = chat(served)
    assert reply.prompt_logprobs is reply.prompt_token_ids is reply.kv_transfer_params is None
    assert reply.choices[0].token_ids is reply.choices[0].stop_reason is None
    (choice,) = served.openai.completions.create(model="tiny", prompt="Hi").choices
    assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
    _, text = served.fetch("/v1/completions", {"prompt": "Hi", "stream": True})
    choices = [json.loads(data)["choices"][0] for data in re.findall(r"data: ({.*)", text)]
    assert {(choice["token_ids"], choice["prompt_token_ids"], choice["stop_reason"]) for choice in choices} == {
        (None,) * 3
    }


def test_role_chunk_counts_no_token(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    role, first, *_ = chat(served, stream=True, stream_options=options)
    assert (role.usage.completion_tokens, role.usage.total_tokens) == (0, role.usage.prompt_tokens)
    assert first.usage.completion_tokens > 0
    assert role.prompt_token_ids is first.choices[0].token_ids is None
