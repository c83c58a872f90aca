import cProfile
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.sampling_params import ReasoningSpan
from octavo.text.parsers.call_formats import CALL_FORMATS, PLAIN_JSON
from octavo.text.parsers.cursor import Markers
from octavo.text.parsers.reply_parser import CallRules, ReplyParser

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
FORMATS = {name: CALL_FORMATS[name] for name in ("hermes", "llama3_json", "mistral", "pythonic")} | {
    "forced": PLAIN_JSON
}
THINK, OPENED = ReasoningSpan("<think>", "</think>", False), ReasoningSpan("<think>", "</think>", True)
VOLUME, TIME = ("set_volume", '{"level":7}'), ("get_time", "{}")
VOLUME_JSON, TIME_JSON = '{"name": "set_volume", "arguments": {"level":7}}', '{"name": "get_time", "arguments": {}}'


def new_parser(form, reasoning=None, hidden=None, **rules):
    return ReplyParser(
        reasoning, CallRules([FORMATS[form]], dict.fromkeys(["set_volume", "get_time"]), **rules), hidden
    )


def parse(pieces, form="hermes", **options):
    """Joins the results as a client does."""
    parser, content, reasoning, calls = new_parser(form, **options), "", "", []
    for number, piece in enumerate(pieces, 1):
        parsed = parser.feed(piece, is_last=number == len(pieces))
        content, reasoning = content + parsed.content, reasoning + parsed.reasoning
        for call in parsed.tool_calls:
            if call.index == len(calls):
                assert call.id and call.name
                calls.append((call.name, call.arguments))
            else:
                assert (call.index, call.id, call.name) == (len(calls) - 1, None, None)
                calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return reasoning, content, calls


def parse_at_every_cut(text, form="hermes", **options):
    whole = parse([text], form, **options)
    for pieces in [[*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]:
        assert parse(pieces, form, **options) == whole
    return whole


@pytest.mark.parametrize(
    ("form", "text", "content"),
    [
        ("hermes", f"<tool_call>\n{VOLUME_JSON}\n</tool_call>\n<tool_call>\n{TIME_JSON}\n</tool_call>\n", ""),
        ("hermes", f"A <b\n<tool_call>{VOLUME_JSON}</tool_call> c<tool_call>{TIME_JSON}", "A <b\n c"),
        ("hermes", '<tool_call>{"arguments": {"level":7}, "name": "set_volume"} {"name": "get_time"}</tool_call>', ""),
        ("hermes", r'<tool_call>{"name":"set_volume","arguments":"{\"level\":7}"}<tool_call>' + TIME_JSON, ""),
        ("llama3_json", f" {VOLUME_JSON}; {TIME_JSON}".replace("arguments", "parameters"), ""),
        ("llama3_json", f"So:<|python_tag|>{VOLUME_JSON}\n{TIME_JSON} done", "So: done"),
        ("mistral", f'Yes[TOOL_CALLS] [{VOLUME_JSON[:-1]}, "id": "abcdefghi"}}, {TIME_JSON}]', "Yes"),
        ("mistral", '[TOOL_CALLS]set_volume[ARGS]{"level":7}[TOOL_CALLS]get_time[CALL_ID]abcdefghi[ARGS]{}', ""),
        ("mistral", '[TOOL_CALLS]set_volume{"level":7}[TOOL_CALLS]get_time{}', ""),
        ("forced", f"[ {VOLUME_JSON} , {TIME_JSON} ]", ""),
    ],
)
def test_calls_keep_their_endings_at_every_cut(form, text, content):
    assert parse_at_every_cut(text, form) == ("", content, [VOLUME, TIME])


@pytest.mark.parametrize("wrapping", ["{}", "<|python_start|>{}<|python_end|>"])
def test_pythonic_calls(wrapping):
    text = """[set_volume(level=-7, from='a,)\\'', b=[true, None, {"c": (1, "")}], d='''it's''',), get_time()]"""
    _, content, calls = parse_at_every_cut(wrapping.format(text), "pythonic")
    expected = {"level": -7, "from": "a,)'", "b": [True, None, {"c": [1, ""]}], "d": "it's"}
    assert (content, calls) == ("", [("set_volume", json.dumps(expected)), TIME])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", " Write <tool_call> and </tool_call>, or <tool_c"),
        ("hermes", '<tool_call>\n{"name": "set_vol'),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>\n'),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get_time", "arguments": [1]}</tool_call>'),
        ("llama3_json", '{"name": "Alice", "parameters": {}}'),
        ("llama3_json", '{"name": "get_time", "description": "A clock"}'),
        ("mistral", "[TOOL_CALLS]get_time[ARGS]"),
        ("pythonic", "[1, 2]"),
        ("pythonic", "get_time() is a function"),
        ("pythonic", "[print(a=1)]"),
        ("pythonic", "[set_volume(7)]"),
        ("pythonic", "[set_volume(level=len('a'))]"),
        ("pythonic", "[set_volume(level={1}, b=1e999)]"),
        ("pythonic", "[set_volume(level=7"),
    ],
)
def test_what_is_not_a_call_is_content(form, text):
    assert parse_at_every_cut(text, form) == ("", text, [])


@pytest.mark.parametrize(
    ("ending", "content", "arguments"),
    [('{"a": "b', "", '{"a": "b'), ('{"a": 1</tool_call>', "", '{"a": 1'), ('{}, "b": 2}', ', "b": 2}', "{}")],
)
def test_a_broken_call_loses_nothing(ending, content, arguments):
    text = '<tool_call>{"name": "f", "arguments": ' + ending
    assert parse_at_every_cut(text) == ("", content, [("f", arguments)])


@pytest.mark.parametrize(
    ("span", "text", "expected"),
    [
        (THINK, "\n<think>\na <\n\nb\n</think>\n\n  c\n", ("a <\n\nb", "  c\n", [])),
        (THINK, " a <think>b</think>", ("", " a <think>b</think>", [])),
        (THINK, "<think>a</thi", ("a</thi", "", [])),
        (THINK, "<thin", ("", "<thin", [])),
        (OPENED, "a</think>b</think>", ("a", "b</think>", [])),
        (OPENED, f"<think><tool_call></think>\n<tool_call>{TIME_JSON}</tool_call>", ("<tool_call>", "", [TIME])),
    ],
)
def test_reasoning(span, text, expected):
    assert parse_at_every_cut(text, reasoning=span) == expected


def test_arguments_and_other_json_stream_as_they_come():
    (call,) = new_parser("hermes").feed('<tool_call>{"name": "f", "arguments": {"a": "b', is_last=False).tool_calls
    assert (call.name, call.arguments) == ("f", '{"a": "b')
    assert new_parser("llama3_json").feed('{"city": "Os', is_last=False).content == '{"city": "Os'


def test_only_the_first_call_without_parallel_calls():
    assert parse_at_every_cut(f"[{VOLUME_JSON}, {TIME_JSON}]", "forced", allows_parallel=False) == ("", "", [VOLUME])


def test_special_tokens_are_hidden_but_not_from_arguments():
    text, hidden = 'a<s>b[TOOL_CALLS]f[ARGS]{"html": "<s>"}</s>', Markers(["<s>", "</s>"])
    assert parse_at_every_cut(text, "mistral", hidden=hidden) == ("", "ab", [("f", '{"html": "<s>"}')])


@pytest.mark.parametrize("form", FORMATS)
def test_deep_nesting_does_not_raise(form):
    text = '[set_volume(a={"arguments": ' + "[" * 3000 + "]" * 3000 + "})]"
    assert parse([text], form) == ("", text, [])


FRAGMENTS = [
    *"{}[]()\"'\\,;:= \n<é1",
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<s>"],
    *['{"name": "get_time", ', '"arguments": ', "[get_time(", "a=", "get_time", VOLUME_JSON, TIME_JSON],
]


@pytest.mark.parametrize("form", FORMATS)
@seeded
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join),
    size=st.integers(1, 9),
    span=st.sampled_from([None, THINK, OPENED]),
    hidden=st.sampled_from([None, Markers(["<s>", "<s>1", "[ARGS]"])]),
)
def test_any_text_reads_the_same_in_pieces(form, text, size, span, hidden):
    pieces = [text[start : start + size] for start in range(0, len(text) + 1, size)]
    whole = parse([text], form, reasoning=span, hidden=hidden)
    assert parse(pieces, form, reasoning=span, hidden=hidden) == whole
    if not (whole[2] or span or hidden):
        assert whole[1] == text


@pytest.mark.parametrize("form", FORMATS)
@settings(seeded, max_examples=100)
@given(
    opening=st.sampled_from(["", "<tool_call>{", "[TOOL_CALLS]", '{"name": "get_time", "arguments": ', "[get_time(a="]),
    parts=st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=15),
    ending=st.sampled_from(["", ")]", "}}"]),
    cuts=st.lists(st.integers(0, 120), max_size=10),
    span=st.sampled_from([None, THINK, OPENED]),
)
@pytest.mark.slow
def test_any_characters_read_the_same_at_any_cuts(form, opening, parts, ending, cuts, span):
    text = opening + "".join(parts) + ending
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parse([text], form, reasoning=span)
    assert parse(pieces, form, reasoning=span) == whole
    json.dumps(whole, ensure_ascii=False).encode()


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "mistral", "forced"])
def test_deep_arguments_come_back_as_written(form):
    arguments = '{"a":' * 5000 + "1" + "}" * 5000
    text = "".join(FORMATS[form].openers[:1]) + f'{{"name": "get_time", "arguments": {arguments}}}'
    assert parse([text], form) == ("", "", [("get_time", arguments)])


@pytest.mark.parametrize("value", ["-" * 20_000 + "1", "1+" * 20_000 + "1", "9" * 20_000, "'\0'"], ids=len)
def test_what_breaks_python_s_parser_is_content(value):
    text = f"[get_time(a={value})]"
    assert parse([text], "pythonic") == ("", text, [])


@pytest.mark.parametrize(
    ("form", "opening", "repeated"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "', "b"),
        ("hermes", '<tool_call>{"arguments": ', "["),
        ("hermes", "", "<tool_call>{"),
        ("hermes", "<think>", " "),
        ("mistral", "[TOOL_CALLS]", "f"),
        ("pythonic", "[get_time(a=", "('"),
    ],
)
def test_the_work_on_an_unclosed_call_is_linear(form, opening, repeated):
    def steps(count):
        profile = cProfile.Profile()
        profile.runcall(parse, [opening, *[repeated] * count], form, reasoning=THINK)
        return sum(entry.callcount for entry in profile.getstats())

    assert steps(2000) < 10.5 * steps(200)


words = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(arguments=st.dictionaries(st.sampled_from("abc"), values))
def test_any_arguments_come_back(arguments):
    call = json.dumps({"name": "get_time", "arguments": arguments})
    texts = {
        "hermes": f"<tool_call>{call}</tool_call>",
        "llama3_json": call,
        "mistral": f"[TOOL_CALLS]get_time[ARGS]{json.dumps(arguments)}",
        "pythonic": f"[get_time({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]",
    }
    for form, text in texts.items():
        _, content, ((name, found),) = parse(list(text), form)
        assert (content, name, json.loads(found)) == ("", "get_time", arguments)


@pytest.mark.parametrize(
    "text",
    [
        '{{"name": "set_volume", "arguments": {"a":{"b":"{{c}}"}}}}',
        '{{"name": "set_volume", "arguments": {"a":{"b":"{{c}}"}}}',
        '{{"name": "set_volume", "arguments": {"a":{"b":"{{c}}"}}}}}',
        '{{"name": "set_volume", "arguments": {{"a":{"b":"{{c}}"}}}}}',
        '{{"name": "set_volume", "arguments": {{"a":{{"b":"{{c}}"}}}}}}',
        '{{"arguments": {{"a":{{"b":"{{c}}"}}}}, "name": "set_volume"}}',
    ],
)
def test_doubled_braces_are_halved_outside_strings(text):
    reply = f"So.<tool_call>\n{text}\n</tool_call>\n<tool_call>\n{{{TIME_JSON}}}\n</tool_call>"
    assert parse_at_every_cut(reply) == ("", "So.", [("set_volume", '{"a":{"b":"{{c}}"}}'), TIME])


@pytest.mark.parametrize("text", ["{{ user }}", '{{"arguments": {{"a": 1}}, "other": 2}}'])
def test_doubled_braces_around_no_call_stay_as_written(text):
    assert parse_at_every_cut(text, "llama3_json") == ("", text, [])
