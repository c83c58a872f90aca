import copy
import json

import pytest
from openai.types.chat import ChatCompletionMessage
from transformers import AutoTokenizer

from octavo.errors import ConfigurationError, InvalidRequestError
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.tokenizer import Tokenizer

PLAIN = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
RICH = """{{- bos_token }}
{% set state = namespace(turns=0) %}
{% if tools is not none %}
    {{ tools | tojson(indent=1) }}{{ tools | tojson }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}({{ message.content }}){% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ state.turns }}. {{ message['content'] | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now('%Y') | length }} {{ mood | default('calm') }} {{ documents is none }}
"""
PARTS_ONLY = "{% for m in messages %}{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endfor %}"
EITHER = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endif %}{% endfor %}"
)
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " <b>café</b> {{ 7 * 7 }}"},
    {"role": "assistant", "content": "It is "},
]
TOOLS = [{"type": "function", "function": {"name": "z", "description": "<é>", "parameters": {}}}]


def load(folder, override=None):
    return ChatTemplate.load(Tokenizer.load(folder), override)


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("source", ["{{ tools }}" + PLAIN, RICH], ids=["plain", "rich"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "tools": TOOLS},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_prompt_and_ids_equal_transformers(make_folder, source, options):
    folder = make_folder(chat_template=source)
    theirs, messages = AutoTokenizer.from_pretrained(folder), copy.deepcopy(MESSAGES)
    prompt = load(folder).render(messages, variables={"mood": "glad"}, **options)
    assert messages == MESSAGES
    assert prompt == theirs.apply_chat_template(MESSAGES, tokenize=False, mood="glad", **options)
    ids = Tokenizer.load(folder).encode(prompt, add_special_tokens=False)
    assert ids == theirs.apply_chat_template(MESSAGES, return_dict=False, mood="glad", **options)
    assert ids.count(theirs.bos_token_id) == 1


def test_template_files_and_their_order(make_folder):
    folder = make_folder()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert load(folder).render(MESSAGES) == "json"
    folder = make_folder(chat_template="config")
    assert load(folder).render(MESSAGES) == "config"
    (folder / "chat_template.jinja").write_text("jinja")
    assert load(folder).render(MESSAGES) == "jinja"
    (folder / "mine.txt").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert load(folder, str(folder / "mine.txt")).render(MESSAGES) == "a\nb"
    assert load(folder, "{{ 1 + 1 }}").render(MESSAGES) == "2"
    assert load(folder).render(MESSAGES, template="{{ 1 + 2 }}") == "3"


def test_named_templates(make_folder):
    named = [{"name": name, "template": name.upper()} for name in ("default", "tool_use", "rag")]
    template = load(make_folder(chat_template=named))
    assert template.render(MESSAGES) == "DEFAULT"
    assert template.render(MESSAGES, tools=TOOLS) == "TOOL_USE"
    assert template.render(MESSAGES, template="rag") == "RAG"


@pytest.mark.parametrize(
    ("source", "content_format", "from_string", "from_parts"),
    [
        ("{{ messages[0].content }}", "auto", "a", "a\nb"),
        ("{{ '' + messages[0].content }}", "auto", "a", "a\nb"),
        (PARTS_ONLY, "auto", "<a>", "<a><b>"),
        (EITHER, "auto", "a", "<a><b>"),
        (EITHER, "string", "a", "a\nb"),
        (EITHER, "openai", "<a>", "<a><b>"),
    ],
)
def test_content_comes_in_the_form_that_the_template_reads(source, content_format, from_string, from_parts):
    template = ChatTemplate({"default": source}, {})
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert template.render(user("a"), content_format=content_format) == from_string
    assert template.render(user(parts), content_format=content_format) == from_parts


def test_openai_roles_and_objects():
    messages = [{"role": "developer", "content": "a"}, ChatCompletionMessage(role="assistant", content=None)]
    prompt = ChatTemplate({"default": PLAIN}, {}).render(messages, add_generation_prompt=False)
    assert prompt == "[system]a[assistant]"


@pytest.mark.parametrize(
    ("messages", "options", "field", "words"),
    [
        ([], {}, "messages", "at least one"),
        (["hello"], {}, "messages[0]", "object"),
        ([{"content": "a"}], {}, "messages[0].role", "string"),
        (user(None), {}, "messages[0].content", "string"),
        (user(object()), {}, "messages", "JSON"),
        (user([{"type": "image_url"}]), {}, "messages[0].content[0]", "only text"),
        (user("\ud800"), {}, "messages", "surrogate"),
        (MESSAGES, {"continue_final_message": True}, "continue_final_message", "add_generation_prompt"),
        (MESSAGES, {"variables": {"messages": []}}, "chat_template_kwargs", "cannot set"),
        (MESSAGES, {"content_format": "html"}, "chat_template_content_format", "html"),
        (MESSAGES, {"template": "missing.jinja"}, "chat_template", "neither"),
        (MESSAGES, {"template": "{% if %}"}, "chat_template", "line 1"),
        (MESSAGES, {"template": "{{ raise_exception('Roles must alternate') }}"}, "messages", "alternate"),
        (MESSAGES, {"template": "{{ 1 // 0 }}"}, "messages", "zero"),
        (MESSAGES, {"template": "{{ messages.__class__.__name__ }}"}, "messages", "unsafe"),
        (MESSAGES, {"template": "{{ messages.pop() }}"}, "messages", "unsafe"),
    ],
)
def test_refusals_name_the_field(messages, options, field, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        ChatTemplate({"default": PLAIN}, {}).render(messages, **options)
    assert caught.value.field == field


def test_model_without_a_template_fails_only_when_rendering(make_folder):
    template = load(make_folder())
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        template.render(MESSAGES)


@pytest.mark.parametrize("override", ["missing.jinja", "{% if %}"])
def test_bad_override_fails_at_start_up(make_folder, override):
    with pytest.raises(ConfigurationError, match="chat template"):
        load(make_folder(), override)
