"""The ways in which models write tool calls, under the names that vLLM gives their parsers."""

from __future__ import annotations

import json
from dataclasses import replace

from octavo.text.parsers import harmony
from octavo.text.parsers.call_format import CallFormat, CallSyntax, XmlTags
from octavo.text.parsers.gemma_calls import DELIMITER, read_gemma_call
from octavo.text.parsers.json_calls import read_json_calls, read_mistral_calls
from octavo.text.parsers.python_calls import python_call, read_python_calls
from octavo.text.parsers.xml_calls import xml_format

_HERMES, _LLAMA = (f'{{~"name"~:~"$name"~,~"{key}"~:' for key in ("arguments", "parameters"))
_LAST_VALUE = "~$arguments~}"


def _json_list(opener: str, closer: str = "", rest: str = _LAST_VALUE) -> CallSyntax:
    return CallSyntax(f"{opener}~[~", _HERMES, rest, "~,~", f"~]{closer}")


def _python_list(opener: str, closer: str = "") -> CallSyntax:
    signs = () if opener else ("[", "$name", "(")
    return CallSyntax(f"{opener}[", "$name(", "$arguments)", ",~", f"]{closer}", "python", signs)


def _function_tags(opener: str, closer: str, padding: str) -> XmlTags:
    return XmlTags(opener, "<function=", ">", "<parameter=", ">", "</parameter>", "</function>", closer, padding)


def _invoke_tags(block: str, prefix: str = "") -> XmlTags:
    names = (f'<{prefix}invoke name="', '">', f'<{prefix}parameter name="', '">')
    ends = (f"</{prefix}parameter>", f"</{prefix}invoke>", f"</{prefix}{block}>")
    return XmlTags(f"<{prefix}{block}>", *names, *ends, groups_calls=True)


def _dsml_tags(block: str) -> XmlTags:
    return replace(_invoke_tags(block, "｜DSML｜"), key_end='" string="true">', typed_key_end='" string="false">')


def _key_value_tags(form: str, groups_calls: bool = False, name_end: str = "") -> XmlTags:
    """`form` makes a tag's name from GLM's."""
    calls, call, key, value = (form.format(name) for name in ("tool_calls", "tool_call", "arg_key", "arg_value"))
    values = (f"<{key}>", f"</{key}>~<{value}>", f"</{value}>")
    if groups_calls:
        return XmlTags(f"<{calls}>", f"<{call}>", name_end, *values, f"</{call}>", f"</{calls}>", groups_calls=True)
    return XmlTags(f"<{call}>", "", name_end, *values, "", f"</{call}>")


_LFM_SYNTAX = _python_list("<|tool_call_start|>", "<|tool_call_end|>")
_PYTHONIC = CallFormat(
    read_python_calls,
    (_python_list(""), _python_list("<|python_tag|>"), _python_list("<|python_start|>", "<|python_end|>"), _LFM_SYNTAX),
    ("<|python_tag|>", "<|python_start|>", "<|tool_call_start|>"),
    ("<|python_end|>", "<|tool_call_end|>"),
    may_be_unmarked=True,
    signature=r"\[\s*NAME\(",
)
# The models put the recipient after the channel, and their templates put it before.
HARMONY = CallFormat(
    harmony.read_no_calls,
    tuple(
        CallSyntax("", f"{header}<|message|>", "$arguments", None)
        for header in (
            "<|channel|>commentary to=functions.$name~<|constrain|>~json",
            "<|channel|>commentary to=functions.$name json",
            " to=functions.$name<|channel|>commentary~<|constrain|>~json",
            " to=functions.$name<|channel|>commentary~json",
        )
    ),
    end_tokens=harmony.END_TOKENS,
    signature=r"to=functions\.NAME\b",
    preamble=("<|start|>", "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>"),
)
# What the schema for `required` and for a named tool makes a model write, if its own format is of no use.
PLAIN_JSON = CallFormat(read_json_calls, may_be_unmarked=True)

# Detection takes the first that matches.
CALL_FORMATS = {
    "hermes": CallFormat(
        read_json_calls,
        (CallSyntax("<tool_call>~", _HERMES, _LAST_VALUE, "~</tool_call>~<tool_call>~", "~</tool_call>"),),
        ("<tool_call>",),
        ("</tool_call>",),
        signature=r'<tool_call>\s*\{[^<]*"NAME"',
        announcement=r'<tool_call>\s*\{\s*"(name|arguments)"',
    ),
    "mistral": CallFormat(
        read_mistral_calls,
        (
            _json_list("[TOOL_CALLS]"),
            _json_list("[TOOL_CALLS]", rest='~$arguments~,~"id"~:~"$id"~}'),
            CallSyntax("[TOOL_CALLS]", "$name[ARGS]", "$arguments", "[TOOL_CALLS]"),
            CallSyntax("[TOOL_CALLS]", "$name[CALL_ID]", "$id[ARGS]$arguments", "[TOOL_CALLS]"),
        ),
        ("[TOOL_CALLS]",),
        inner_markers=("[CALL_ID]", "[ARGS]"),
        signature=r'\[TOOL_CALLS\]\s*(NAME|\[\s*\{[^\]]*"NAME")',
    ),
    "llama3_json": CallFormat(
        read_json_calls,
        (
            CallSyntax("", _LLAMA, _LAST_VALUE, ";~", signs=('"name"', '"parameters"')),
            CallSyntax("<|python_tag|>", _LLAMA, _LAST_VALUE, ";~"),
            CallSyntax("<|python_start|>", _LLAMA, _LAST_VALUE, ";~", "<|python_end|>"),
        ),
        ("<|python_tag|>", "<|python_start|>"),
        ("<|python_end|>",),
        may_be_unmarked=True,
        signature=r'\{\s*"name":\s*"NAME",\s*"parameters":',
    ),
    "lfm2": replace(
        _PYTHONIC,
        syntaxes=(_LFM_SYNTAX,),
        signature=r"<\|tool_call_start\|>\s*\[\s*NAME\(",
        announcement=r"List of tools: (<\|tool_list_start\|>)?\[",
        write=lambda calls: f"<|tool_call_start|>[{', '.join(python_call(*call) for call in calls)}]<|tool_call_end|>",
    ),
    "pythonic": _PYTHONIC,
    "granite": CallFormat(
        read_json_calls,
        (_json_list("<|tool_call|>"), _json_list("<tool_call>")),
        ("<|tool_call|>", "<tool_call>"),
        may_be_unmarked=True,
        signature=r'<\|tool_call\|>\s*\[?\s*\{[^<]*"NAME"',
        announcement=r"<\|start_of_role\|>(available_)?tools<\|end_of_role\|>",
        write=lambda calls: (
            "<|tool_call|>"
            + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)
        ),
    ),
    "nemotron_json": CallFormat(
        read_json_calls,
        (_json_list("<TOOLCALL>", "</TOOLCALL>"),),
        ("<TOOLCALL>",),
        ("</TOOLCALL>",),
        signature=r'<TOOLCALL>\s*\[\s*\{[^<]*"NAME"',
    ),
    "qwen3_coder": xml_format(_function_tags("<tool_call>", "</tool_call>", padding="\n")),
    "seed_oss": xml_format(_function_tags("<seed:tool_call>", "</seed:tool_call>", padding="")),
    "glm45": replace(xml_format(_key_value_tags("{}")), end_tokens=("<|observation|>",)),
    "hy_v3": xml_format(_key_value_tags("{}:opensource", groups_calls=True, name_end="<tool_sep:opensource>")),
    "k2_horizon": xml_format(_key_value_tags("ifm|{}", groups_calls=True)),
    "minimax_m2": xml_format(_invoke_tags("minimax:tool_call")),
    "deepseek_v32": xml_format(_dsml_tags("function_calls")),
    "deepseek_v4": xml_format(_dsml_tags("tool_calls")),
    "gemma4": CallFormat(
        read_gemma_call,
        (
            CallSyntax(
                "<|tool_call>", "call:$name{", "$arguments}", "<tool_call|>~<|tool_call>", "<tool_call|>", "gemma"
            ),
        ),
        ("<|tool_call>",),
        ("<tool_call|>",),
        (DELIMITER,),
        may_be_unmarked=True,
        end_tokens=("<|tool_response>",),
        signature=r"<\|tool_call>call:NAME\{",
        preamble=("<|tool_call>", "{}"),
    ),
    "openai": HARMONY,
}
TOOL_PARSERS = {
    **{name: name for name in CALL_FORMATS},
    **dict.fromkeys(("granite4", "qwen3_json"), "hermes"),
    **dict.fromkeys(("qwen3_xml", "step3p5", "mimo"), "qwen3_coder"),
    **dict.fromkeys(("glm47", "poolside_v1"), "glm45"),
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
}
