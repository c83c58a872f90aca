"""Each template here has the habit of a family of published ones."""

import pytest

from benchmarks.chat_templates import SHAPES, Conversation, faults, random_shapes
from octavo.errors import InvalidRequestError
from octavo.text.templates.chat_template import ChatTemplate

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
ALTERNATES = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}{% endif %}"


def each(body, of="messages"):
    return "{% for m in " + of + " %}" + body + "{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}"


TURN = "<{{ m.role }}>{{ m.content }}" + CALLS
TEMPLATES = {
    "shows all": TOOLS + each("{{ m.reasoning_content }}" + TURN),
    "first part of a system message": each(
        "<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% elif m.role == 'system' %}{{ m.content[0].text }}"
        "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"
    ),
    "parts from the user alone": TOOLS
    + each(
        "{% if m.role == 'user' %}{% for part in m.content %}{{ part.text }}{% endfor %}{% else %}"
        + TURN
        + "{% endif %}"
    ),
    "last system message": "{{ (messages | selectattr('role', 'eq', 'system') | list | last | default({})).content }}"
    + each(TURN, "messages if m.role != 'system'"),
    "system messages first": TOOLS
    + each(TURN, "messages if m.role == 'system'")
    + each(TURN, "messages if m.role != 'system'"),
    "no later system message": TOOLS + each(refusing("m.role == 'system' and not loop.first") + TURN),
    "strict turns": each(
        refusing("m.role not in ('user', 'assistant')") + ALTERNATES + "<{{ m.role }}>{{ m.content }}"
    ),
    "one call or a text": TOOLS
    + each(
        refusing("m.tool_calls | length > 1") + "<{{ m.role }}>" + CALLS + "{{ '' if m.tool_calls else m.content }}"
    ),
    "result of the last call": TOOLS
    + "{% set last = namespace() %}"
    + each(
        "<{{ last.name if m.role == 'tool' else m.role }}>{{ m.content }}{% for c in (m.tool_calls or [])[:1] %}"
        "{% set last.name = c.function.name %}({{ last.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    ),
    "one answer a question": TOOLS
    + each(ALTERNATES, "messages if m.role in ('user', 'assistant') and not m.tool_calls")
    + each("<{{ m.role }}>" + CALLS + "{{ '' if m.tool_calls else m.content }}"),
    "calls only with tools": TOOLS
    + each("{% if tools %}" + TURN + "{% elif m.role != 'tool' %}{{ m.content }}{% endif %}"),
    "needs tools and reasoning": "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    + each(refusing("m.role == 'assistant' and m.reasoning_content is undefined") + TURN),
    "needs functions": "{{ functions + datetime }}" + each(TURN),
    "text after the call": TOOLS
    + each(
        "{{ '' if not loop.first and loop.previtem.role == m.role else '<' + m.role + '>' }}"
        + CALLS
        + "{{ '' if m.tool_calls else m.content }}"
    ),
    "calls first": TOOLS + each("<{{ m.role }}>" + CALLS + "{{ m.content }}"),
    "names calls by id": TOOLS
    + each("{{ m.content }}{% for c in m.tool_calls %}({{ c.id }} {{ c.function.arguments | tojson }}){% endfor %}"),
}


def render(name, shape, has_tools=False):
    """The prompt, with each text as its number."""
    conversation = Conversation(shape, has_tools)
    prompt = ChatTemplate({"default": TEMPLATES[name]}, {}).render(conversation.messages, tools=conversation.tools)
    return prompt.replace("word", "").replace("end", "").replace('{"query": ', "").replace("}", "").rpartition("]")[2]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.slow
def test_no_text_is_lost_moved_or_refused(name):
    long = "S U S " + "Ac T Acc T T U " * 8 + "S A U Arc T"
    assert not list(faults(TEMPLATES[name], [*SHAPES, long, *random_shapes(20)]))


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("shows all", "S U S Ac T U", '<system>0<user>1<system>2<assistant>3(function_0 "4")<tool>5<user>6'),
        ("first part of a system message", "Sp U", "<system>0\n1\n2<user>3"),
        ("no later system message", "S U S A S U", "<system>0<user>1\n\n2<assistant>3<user>4\n\n5"),
        ("no later system message", "U Aec T S", '<user>0<assistant>(function_0 "1")<tool>2<user>3'),
        ("strict turns", "S U Ar U", "<user>0\n\n1<assistant>2<user>4"),
        (
            "one call or a text",
            "U Acc T T",
            '<user>0<assistant>1<assistant>(function_0 "2")<assistant>(function_1 "3")<tool>4<tool>5',
        ),
        (
            "result of the last call",
            "U Aecc T T",
            '<user>0<assistant>(function_0 "1")<function_0>3<assistant>(function_1 "2")<function_1>4',
        ),
        ("one answer a question", "U Aec T U", '<user>0<assistant>(function_0 "1")<tool>2\n\nUser: 3'),
        ("text after the call", "U Ac T", '<user>0\n\nAssistant: 1<assistant>(function_0 "2")<tool>3'),
        ("calls first", "U Ac T", '<user>0<assistant>1<assistant>(function_0 "2")<tool>3'),
        ("names calls by id", "U Aec T", '0(functions.function_0:0 "1")2'),
    ],
)
def test_only_what_the_template_cannot_express_is_changed(name, shape, expected):
    assert render(name, shape) == expected


@pytest.mark.parametrize("name", ["strict turns", "one answer a question", "no later system message"])
def test_a_result_never_enters_a_system_turn(name):
    for shape in ("S T", "S Aec T S", "U S T S"):
        conversation = Conversation(shape, has_tools=True)
        [result] = [message["content"] for message in conversation.messages if message["role"] == "tool"]
        prompt = ChatTemplate({"default": TEMPLATES[name]}, {}).render(conversation.messages, tools=conversation.tools)
        before = prompt.partition(result)[0]
        assert max(before.rfind("<user>"), before.rfind("<tool>")) > before.rfind("<system>")


def test_reasoning_keeps_its_place_when_replies_are_merged():
    source = each(refusing("loop.previtem and loop.previtem.role == m.role") + "{{ m.reasoning }}{{ m.content }}")
    prompt = ChatTemplate({"default": source}, {}).render(Conversation("U A Ar", False).messages)
    assert prompt == "word0endword1end\n\nword3end\n\nword2end"


def test_images_stay_parts_when_their_message_is_folded():
    source = each(
        refusing("m.role == 'system'")
        + "{% for part in m.content %}{{ part.text or '' if part.type == 'text' else '#' }}{% endfor %}"
    )
    parts = [{"type": "text", "text": "b"}, {"type": "image", "text": "<image>"}, {"type": "text", "text": "c"}]
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": parts}]
    assert ChatTemplate({"default": source}, {}).render(messages) == "a\n\nb#c"


def test_older_and_rarer_forms_of_a_message_are_shown():
    messages = [
        {"role": "assistant", "content": "z", "refusal": "a"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "b"}]},
        {"role": "assistant", "reasoning": "", "thinking": "c", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "d"},
    ]
    prompt = ChatTemplate({"default": TEMPLATES["shows all"]}, {}).render(messages)
    assert prompt == "<assistant>z\na<assistant>bc<assistant>(f {})<tool>d"


def test_a_parameter_that_the_template_skips_is_still_described():
    source = (
        "{% for t in tools %}{{ t.function.name }}{% for name, schema in t.function.parameters.properties.items() "
        "if name != 'type' %}{{ schema.description }}{% endfor %}{% endfor %}"
    )
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"type": {"description": "Its kind"}}}},
    }
    template = ChatTemplate({"default": source + each(TURN)}, {})
    assert "Its kind" in template.render([{"role": "user", "content": "a"}], tools=[tool])


def test_what_cannot_be_shown_is_refused():
    conversation = Conversation("U A U A U", has_tools=False)
    with pytest.raises(InvalidRequestError, match="leaves out"):
        ChatTemplate({"default": each(TURN, "messages[-3:]")}, {}).render(conversation.messages)
    with pytest.raises(InvalidRequestError, match="cannot be continued"):
        ChatTemplate({"default": each(TURN)}, {}).render(
            Conversation("U Ac", False).messages, add_generation_prompt=False, continue_final_message=True
        )
