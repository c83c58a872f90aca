"""Requests in the shapes that Codex sends."""

import json
import re

import openai
import pytest

from octavo.server.openai.responses_reply import ResponsesReply
from octavo.server.openai.responses_tools import Toolbox, custom_input
from octavo.server.openai.translation import Node, nodes
from tests.server.protocols.test_responses import PATH, create, stream
from tests.support.server import connect

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN\\n" /[+-]"[ab]{1,3}"/ "\\nEND"'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits a file.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": {"type": "object"}}
WEB = {"type": "web_search", "external_web_access": False}
TEXT = 'BEGIN\n+"é\\😀"\nEND'
HI = {"type": "message", "id": "msg_1", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}


def function(name, **fields):
    return {"type": "function", "name": name, "strict": False, "parameters": {"type": "object"}, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": list(tools)}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def shown(served):
    listed = re.match(r"Call within <tool_call></tool_call>: (.*)", served.prompt)
    return {tool["function"]["name"]: tool["function"] for tool in json.loads(listed[1])} if listed else {}


def answered(output):
    """As Codex sends it back: with no status, and with a result for each call."""
    items = [item.model_dump(exclude={"status"}, exclude_none=True) for item in output]
    calls = [item for item in items if "call_id" in item]
    return items + [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in calls]


TOOLS = [function("run"), PATCH, namespace("team", function("start"), function("run")), WEB]
LONG_NAMESPACE = namespace("n" * 129, function("run"))


def test_each_kind_of_call_comes_back_in_its_own_form_and_can_be_sent_back(served, caplog):
    served.script = call("patch", input=TEXT) + call("team__run", n=1) + call("run", n=2)
    fields = {"tools": TOOLS, "store": False, "client_metadata": {"turn": "1"}, "reasoning": {"summary": "auto"}}
    events = stream(served, input=[HI], **fields)
    assert list(shown(served)) == ["run", "patch", "team__start", "team__run"]
    assert GRAMMAR["definition"] in shown(served)["patch"]["description"]
    assert shown(served)["team__start"]["description"] == "About team."
    assert "does not know" not in caplog.text
    output = events[-1].response.output
    assert [(item.type, item.namespace, item.name) for item in output] == [
        ("custom_tool_call", None, "patch"),
        ("function_call", "team", "run"),
        ("function_call", None, "run"),
    ]
    added, delta, done, finished = events[2:6]
    assert (added.item.input, delta.delta, done.input, finished.item.input) == ("", TEXT, TEXT, TEXT)
    assert (delta.type, delta.item_id) == ("response.custom_tool_call_input.delta", output[0].id)
    assert create(served, input=[HI], tools=TOOLS).output[0].input == TEXT
    create(served, input=[HI, *answered(output)], tools=TOOLS, max_output_tokens=1)
    assert f"[assistant]{served.script}<|im_end|>[tool {output[0].call_id}]ok" in served.prompt


def test_a_name_without_its_namespace_is_found(served):
    served.script = call("start")
    (item,) = create(served, input="Hi", tools=TOOLS).output
    assert (item.namespace, item.name) == ("team", "start")


def test_allowed_tools_are_found_without_a_pass_over_all_tools_for_each():
    class Name(str):
        __slots__ = ()
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    comparisons, tools = [], [function(Name(f"f{index}")) for index in range(200)]
    allowed = [function(f"f{index}") for index in range(200)]
    choice = Node({"type": "allowed_tools", "mode": "auto", "tools": allowed}, "tool_choice")
    assert len(Toolbox(nodes([namespace("team", *tools)], "tools"), [], choice).shown) == 200
    assert len(comparisons) < 2000


@pytest.mark.parametrize("name", ["patch", "team__run"])
def test_a_call_that_was_cut_off_can_be_sent_back(served, name):
    served.script = call(name, input="word " * 200)
    (item,) = create(served, input=[HI], tools=TOOLS, max_output_tokens=90).output
    assert item.status == "incomplete"
    assert name != "patch" or item.input.startswith("word word")
    assert create(served, input=[HI, *answered([item])], tools=TOOLS, max_output_tokens=1).error is None


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"patch": "a"}', "a"), ('{"input": "a", "b": 1}', "a"), ("{}", ""), ('{"input": 1}', None), ('{"a', None)],
)
def test_custom_input_is_never_lost(arguments, text):
    assert custom_input(arguments, is_unfinished=False) == (arguments if text is None else text)


@pytest.mark.parametrize(
    ("form", "choice"),
    [
        (GRAMMAR, {"type": "custom", "name": "patch"}),
        ({"type": "grammar", "syntax": "regex", "definition": r'BEGIN\n[+-]"[ab]{1,3}"\nEND'}, "required"),
    ],
)
def test_a_forced_custom_tools_grammar_binds_a_random_model(served, form, choice):
    fields = {"tools": [{**PATCH, "format": form}, WEB], "tool_choice": choice, "reasoning": {"effort": "none"}}
    events = stream(served, input="Hi", temperature=0, **fields)
    (item,) = events[-1].response.output
    assert re.fullmatch(r'BEGIN\n[+-]"[ab]{1,3}"\nEND', item.input)
    assert "".join(event.delta for event in events if event.type.endswith("input.delta")) == item.input
    assert create(served, input="Hi", temperature=0, **fields).output[0].input == item.input


def test_deferred_tools_are_shown_once_a_search_has_found_them(served):
    mail = namespace("mcp__mail__", function("send", defer_loading=True))
    served.script = call("tool_search", query="mail")
    (search,) = stream(served, input=[HI], tools=[SEARCH, mail])[-1].response.output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "mail"})
    assert list(shown(served)) == ["tool_search"]
    found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [mail]}
    served.script = call("mcp__mail__send")
    (item,) = create(served, input=[HI, search, found], tools=[SEARCH, mail]).output
    assert (item.namespace, item.name) == ("mcp__mail__", "send")
    assert list(shown(served)) == ["tool_search", "mcp__mail__send"]
    assert "You can now call: mcp__mail__send." in served.prompt
    create(served, input=[HI], tools=[{"type": "tool_search"}, mail], max_output_tokens=1)
    assert list(shown(served)) == ["mcp__mail__send"]


def test_items_bring_tools_settings_and_other_agents_words(served):
    served.script = call("patch", input="a")
    task = {"type": "encrypted_content", "encrypted_content": "Count."}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", PATCH)]},
        HI,
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "cats"}},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": [*HI["content"], task]},
        {"type": "function_call_output", "name": "alarm", "output": "It rang."},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
    ]
    (item,) = create(served, input=items, reasoning={"effort": "low"}).output
    assert (item.namespace, item.name, item.input) == ("functions", "patch", "a")
    assert served.prompt.endswith("[user]Hi\nHi\nCount.\nOutput of alarm:\nIt rang.<|im_end|>[assistant high]")


def test_attachments_in_an_output_become_words_for_a_model_that_cannot_read_them(served):
    output = [
        {"type": "input_text", "text": "Here."},
        {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "original"},
        {"type": "input_file", "filename": "plan.pdf", "file_data": "data:application/pdf;base64,AA=="},
        {"type": "input_audio", "audio_url": "data:audio/wav;base64,AA=="},
    ]
    called = {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": output}
    create(served, input=[HI, called, result], tools=TOOLS, max_output_tokens=1)
    assert re.search(r"(?s)\[tool c\]Here\..*image.*plan\.pdf.*audio", served.prompt)


def test_a_prompt_that_is_too_long_fails_in_the_stream_with_openais_code(served):
    fields = {"input": "龘" * 17_000}
    created, _, failed, _ = served.events(PATH, fields)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    # The client's types lack this code of OpenAI's, so a strict client would refuse it.
    with connect(served.url) as client, pytest.raises(openai.APIError, match="maximum context length") as failure:
        list(client.responses.create(model="tiny", stream=True, **fields))
    assert failure.value.code == "context_length_exceeded"
    assert served.fetch(PATH, fields)[0] == 400


def test_a_keep_alive_after_the_last_delta_adds_nothing_to_a_finished_item(served, monkeypatch):
    last_chunk = ResponsesReply.last_chunk
    monkeypatch.setattr(ResponsesReply, "last_chunk", lambda self, *a: self.idle_chunk() + last_chunk(self, *a))
    served.script = "Yes"
    kinds = [event["type"] for event in served.events(PATH, {"input": "Hi"})]
    assert kinds[-3:] == ["response.output_item.done", "keepalive", "response.completed"]


def test_keep_alives_are_events_that_change_nothing(served, monkeypatch):
    monkeypatch.setattr("octavo.server.http.responses.KEEP_ALIVE_SECONDS", 0.001)
    served.script = call("patch", input="word " * 100)
    events = stream(served, input="word " * 1000, tools=TOOLS, cache_salt="keep-alive")
    assert [event.type for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    deltas = [event.delta for event in events if event.type.endswith("input.delta")]
    assert deltas[0] == ""
    assert "".join(deltas) == "word " * 100


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [WEB], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "other"}}, "tool_choice.name"),
        ({"tools": [WEB, namespace("a", function(""))]}, "tools[1].tools[0].name"),
        ({"tools": [LONG_NAMESPACE]}, "tools[0].name"),
        (
            {"input": [{"type": "tool_search_output", "call_id": "c", "tools": [LONG_NAMESPACE]}]},
            "input[0].tools[0].name",
        ),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type"),
        ({"tools": [namespace("a", namespace("b"))]}, "tools[0].tools[0].type"),
        ({"tools": [function("a__b"), namespace("a", function("b"))]}, "tools[1].tools[0].name"),
        ({"tools": [{**PATCH, "format": {**GRAMMAR, "syntax": "peg"}}]}, "tools[0].format.syntax"),
        ({"tools": [{**PATCH, "format": {**GRAMMAR, "definition": "start: ("}}], "tool_choice": "required"}, "tools"),
        ({"input": [HI, {"type": "compaction", "encrypted_content": "opaque"}]}, "input[1].type"),
    ],
)
def test_refusal_names_the_field(served, fields, param):
    status, text = served.fetch(PATH, {"input": "Hi", "stream": True, **fields})
    assert (status, json.loads(text)["error"]["param"]) == (400, param)
