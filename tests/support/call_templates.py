"""A small chat template for each way to write calls. Each has the habits of a family of published ones."""

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_OPENS = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"
_NOT_EMPTY = "{{ '' if m.content or m.tool_calls else raise_exception('Empty') }}"
_JSON = "{{ value if value is string else value | tojson }}"
_FUNCTION = "{{ c.function.name }}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"


def _calls(call, before="", after=""):
    return f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{after}{{% endif %}}"


def _each(parameter):
    return "{% for key, value in c.function.arguments.items() %}" + parameter + "{% endfor %}"


def _chat(calls, thought=_THOUGHT, opens=_OPENS, tools=_TOOLS):
    turns = "{% for m in messages %}({{ m.role }})" + thought + "{{ m.content }}" + calls + "(end){% endfor %}"
    return tools + turns + "{% if add_generation_prompt %}(assistant)" + opens + "{% endif %}"


def _key_values(name):
    return _each(
        f"<{name % 'arg_key'}>{{{{ key }}}}</{name % 'arg_key'}>\n<{name % 'arg_value'}>{_JSON}</{name % 'arg_value'}>"
    )


def _dsml(block):
    flag = "{{ (value is string) | tojson }}"
    parameter = f'<｜DSML｜parameter name="{{{{ key }}}}" string="{flag}">{_JSON}</｜DSML｜parameter>\n'
    call = f'<｜DSML｜invoke name="{_FUNCTION}">\n{_each(parameter)}</｜DSML｜invoke>\n'
    return _chat(_calls(call, f"<｜DSML｜{block}>\n", f"</｜DSML｜{block}>"))


_GEMMA = """
{%- macro show(value) -%}
  {%- if value is string %}<|"|>{{ value }}<|"|>
  {%- elif value is mapping %}{{ '{' }}
    {%- for key, item in value | dictsort %}{{ key }}:{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}}
  {%- elif value is sequence %}[{% for item in value %}{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ value | tojson if value is boolean else value }}
  {%- endif -%}
{%- endmacro -%}
{%- for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}
  {%- for key, schema in tool.function.parameters.properties.items() if key != 'description' -%}
    ({{ key }} {{ schema.description }})
  {%- endfor -%}
{%- endfor -%}
{%- for m in messages -%}
  {%- if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>
  {%- else -%}
    {%- if m.role != 'assistant' or loop.first or loop.previtem.role not in ('tool', 'assistant') -%}
      ({{ 'model' if m.role == 'assistant' else m.role }})
    {%- endif -%}
    {%- if m.reasoning %}{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' }}{% endif -%}
    {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>
    {%- else %}{{ m.content }}(end)
    {%- endfor -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and messages[-1].role != 'tool' -%}
  (model){{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}
{%- endif -%}
"""
_HARMONY = """
{{- 'Effort: ' + reasoning_effort | default('medium') }}. {{ tools | tojson if tools }}
{%- for m in messages -%}
  {%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
  {%- if m.tool_calls -%}
    <|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- else -%}
    <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>
  {%- endif -%}
{%- endfor -%}
{{- '<|start|>assistant' if add_generation_prompt -}}
"""

TEMPLATES = {
    "qwen3_coder": _chat(
        _calls(
            f"{{{{ '' if loop.first else '\\n' }}}}<tool_call>\n<function={_FUNCTION}>\n"
            + _each(
                "<parameter={{ key }}>\n{{ value | tojson if value is iterable and value is not string else value }}"
                "\n</parameter>\n"
            )
            + "</function>\n</tool_call>"
        )
    ),
    "seed_oss": _chat(
        _calls(
            f"<seed:tool_call>\n<function={_FUNCTION}>\n"
            + _each("<parameter={{ key }}>{{ value }}</parameter>\n")
            + "</function>\n</seed:tool_call>"
        ),
        "{% if m.reasoning %}<seed:think>{{ m.reasoning }}</seed:think>{% endif %}",
        opens="",
    ),
    "glm45": _chat(_calls(f"<tool_call>{_FUNCTION}{_key_values('%s')}</tool_call>")),
    "hy_v3": _chat(
        _calls(
            f"<tool_call:opensource>{_FUNCTION}<tool_sep:opensource>{_key_values('%s:opensource')}</tool_call:opensource>",
            "<tool_calls:opensource>",
            "</tool_calls:opensource>",
        )
    ),
    "minimax_m2": _chat(
        _calls(
            f'<invoke name="{_FUNCTION}">\n'
            + _each(f'<parameter name="{{{{ key }}}}">{_JSON}</parameter>')
            + "</invoke>",
            "<minimax:tool_call>\n",
            "\n</minimax:tool_call>",
        )
    ),
    "deepseek_v4": _dsml("tool_calls"),
    "gemma4": _GEMMA,
    "openai": _HARMONY,
    # These have no place for reasoning, and the last two none for calls.
    "mistral": _chat(
        _calls(f"[TOOL_CALLS]{_FUNCTION}[ARGS]{_ARGUMENTS}"), _NOT_EMPTY, "", "Think in [THINK]. " + _TOOLS
    ),
    "lfm2": _chat("", "", "", "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"),
    "granite": _chat(
        "",
        "",
        "",
        "{{ 'Use <think></think> and <response></response>.' if thinking }}"
        "{% if tools %}<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}{% endif %}",
    ),
}
