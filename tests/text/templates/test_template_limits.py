"""The sandbox and its limits, for the model's template and for a request's own."""

import pytest

from octavo.common import limited_subprocess
from octavo.errors import InvalidRequestError
from octavo.text.templates import runner as template_runner
from octavo.text.templates.chat_template import ChatTemplate

MESSAGES = [{"role": "user", "content": "a"}]
HONEST = "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}"
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def doubling(step, start="'ab'"):
    return f"{{% set n = namespace(s={start}) %}}{{% for _ in range(60) %}}{step}{{% endfor %}}"


@pytest.fixture(scope="module")
def honest():
    return ChatTemplate({"default": HONEST}, {"bos_token": ""})


@pytest.fixture(params=["model's", "request's"])
def render(request, honest):
    options = {"content_format": "string"}
    if request.param == "model's":
        return lambda source: ChatTemplate({"default": source}, {}).render(MESSAGES, **options)
    return lambda source: honest.render(MESSAGES, template=source, **options)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages['__class__']['__base__'] }}", "unsafe"),
        ("{{ (messages | attr('__class__')).mro() }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{{ self._TemplateReference__context.environment }}", "unsafe"),
        ("{{ (messages | map('string')).gi_frame.f_globals }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
        ("{{ '{a.__class__.__name__}'.format_map({'a': 1}) }}", "unsafe"),
        ("{{ ('{0.__class__.__name__}' | attr('format'))(1) }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ messages[0].update(role='system') }}", "unsafe"),
        ("{% set m = messages[0] %}{% set m.role = 'system' %}", "non-namespace"),
        ("{% include 'LICENSE' %}", "no loader"),
        ("{% import 'LICENSE' as other %}", "no loader"),
        ("{% extends 'LICENSE' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "recursion"),
        ("{{ range(10**9) | list }}", "Range too big"),
        ("{{ 9**(9**9) }}", "bits"),
        (doubling("{% set n.s = n.s * n.s %}", 3), "bits"),
        ("{{ 'a' * 10**10 }}", "characters"),
        ("{{ 10**10 * [1] }}", "characters"),
        ("{{ 'a' | center(10**10) }}", "characters"),
        ("{% for m in messages %}{{ 'a'.ljust(10**10) }}{% endfor %}", "characters"),
        ("{{ 'a\nb' | indent(10**10) }}", "characters"),
        ("{{ messages | tojson(indent=10**10) }}", "characters"),
        ("{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}", "characters"),
        ("{{ ('a' * 10**5) | replace('a', 'b' * 10**5) }}", "characters"),
        ("{{ range(99999) | map('string') | join('b' * 10**5) }}", "characters"),
        ("{% set s = 'a' * 10**6 %}{% for _ in range(99999) %}{{ s }}{% endfor %}", "characters"),
        ("{% set s = 'a' * 10**6 %}{% set t %}{% for _ in range(9999) %}{{ s }}{% endfor %}{% endset %}", "characters"),
        (doubling("{% set n.s = n.s + n.s %}"), "characters"),
        (doubling("{% set n.s = (n.s ~ n.s) | trim %}"), "characters"),
        ("{% macro f(s) %}{{ f(s=s + s) }}{% endmacro %}{{ f('ab') }}", "characters"),
        ("{{ raise_exception('\\ud800' * 10**5) }}", "ud800"),
    ],
    ids=lambda value: value[:40],
)
@pytest.mark.slow
def test_a_hostile_template_is_refused(render, source, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        render(source)
    assert len(str(caught.value).encode()) < 7000


@pytest.mark.slow
def test_a_template_leaves_no_memory_behind_for_the_next(honest, monkeypatch):
    # A subprocess is reused only after a quick job, and a busy machine can make these slow.
    monkeypatch.setattr(limited_subprocess, "_LIGHT_SECONDS", 60)
    strings = "".join(f"{{% set {name} = 'a' * 60000000 %}}" for name in "abcde")
    # The condition keeps the renderings that probe the template quick.
    source = "{{ messages[0].content }}{% if messages[0].content == 'a' %}" + strings
    source += "{% macro f() %}{{ f }}{% endmacro %}{{ raise_exception('refused') }}{% endif %}"
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="refused"):
            honest.render(MESSAGES, template=source, content_format="string")


def test_the_checks_change_no_result(render):
    source = (
        "{% set a = 'x' + 'y' ~ 2 ** 3 * 2 %}{{ a | center(6) }}|{{ '-'.join(messages | map(attribute='role')) }}|"
        "{{ messages | join(attribute='content') }}|{{ 'aaa' | replace('a', 'b', 2) }}|{{ 'a\nb' | indent(2, true) }}|"
        "{% for n in [1, 2, 3] if n > 1 %}{{ loop.length }}{{ loop.last }}{{ 'a'.replace('a', 'c') }}{% endfor %}|"
        "{% for n in missing %}{% else %}{{ 1 ** 99999 }}{{ 2 ** -1 }}{% endfor %}"
    )
    assert render(source) == " xy16 |user|a|bba|  a\n  b|2Falsec2Truec|10.5"


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) ~ f(n - 1) %}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
    ids=["loops", "filtered", "macro"],
)
def test_the_model_s_template_runs_out_of_time(source):
    with pytest.raises(InvalidRequestError, match=r"takes more than 0.02 s \(--max-template-seconds"):
        ChatTemplate({"default": source}, {}, 0.02).render(MESSAGES)


@pytest.mark.parametrize(
    "source",
    [
        "{{ '%2000000000d' % 1 }}",
        # Comparing these is one call in C, of 2**60 steps.
        "{% set m = namespace(s=[]) %}"
        + doubling("{% set n.s = [n.s, n.s] %}{% set m.s = [m.s, m.s] %}", "[]")
        + "{{ n.s == m.s }}",
    ],
    ids=["memory", "time"],
)
@pytest.mark.slow
def test_a_request_s_template_cannot_get_round_the_limits(honest, monkeypatch, source):
    monkeypatch.setattr(limited_subprocess, "CPU_SECONDS", 0.5)
    with pytest.raises(InvalidRequestError, match="was stopped") as caught:
        honest.render(MESSAGES, template=source)
    assert caught.value.field == "chat_template"
    assert honest.render(MESSAGES, template=HONEST) == "a"


@pytest.mark.slow
def test_an_honest_template_with_hostile_data(honest):
    many = MESSAGES * 100_000
    assert honest.render(many) == "a" * 100_000
    with pytest.raises(InvalidRequestError, match="characters"):
        honest.render(many[:1000], variables={"bos_token": "b" * 10**6})


def test_data_is_never_a_template_or_a_file(honest, tmp_path):
    assert honest.render(MESSAGES, variables={"bos_token": "{{ 7 * 7 }}"}) == "{{ 7 * 7 }}a"
    with pytest.raises(InvalidRequestError, match="cannot set `chat_template`"):
        honest.render(MESSAGES, variables={"chat_template": "{{ 7 * 7 }}"})
    for name in ("plain.jinja", "{braces}.jinja"):
        (tmp_path / name).write_text("secret")
    with pytest.raises(InvalidRequestError, match="neither"):
        honest.render(MESSAGES, template=str(tmp_path / "plain.jinja"))
    assert honest.render(MESSAGES, template=str(tmp_path / "{braces}.jinja")).endswith("{braces}.jinja")


def test_what_is_kept_of_templates_is_bounded(honest):
    for number in range(20):
        assert honest.render(MESSAGES, template=f"{{{{ {number} }}}}") == template_runner.run_template(
            str(number), {}, 8
        )
    assert honest._detect_format.cache_info().currsize == template_runner._compile.cache_info().currsize == 16
    with pytest.raises(InvalidRequestError, match="Shorten it"):
        honest.render(MESSAGES, template="{{ 1 }}" * 2**18)
