"""Good bodies in each protocol's full depth, which the OpenAPI document gives only as "an object"."""

import copy

from hypothesis import strategies as st

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "maximum": 9}, "b": {"enum": ["x", None]}, "c": {"$ref": "#/$defs/c"}},
    "required": ["a"],
    "$defs": {"c": {"type": "array", "items": {"type": "string", "pattern": "^a+$"}, "maxItems": 2}},
}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TEXT = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "developer", "content": [TEXT]},
    {"role": "user", "content": "a", "name": "n"},
    {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
    {"role": "assistant", "content": [TEXT, TEXT]},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {"logit_bias": {"5": 1.5}, "stop_token_ids": [7], "min_tokens": 1, "top_k": 3, "repetition_penalty": 1.1}
CHATS = [
    {"messages": MESSAGES, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    {"messages": MESSAGES, "tools": TOOLS, "echo": True, "continue_final_message": True, "stream": True},
    {"messages": MESSAGES[1:2], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"messages": MESSAGES[1:2], "functions": [FUNCTION], "logprobs": True, "top_logprobs": 2, "echo": True},
    {"messages": MESSAGES[:2], "chat_template_kwargs": {"enable_thinking": False}, "n": 2, **SAMPLING},
]
COMPLETIONS = [
    {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "stop": ["e"], "bad_words": ["the"], "n": 2, "best_of": 3},
    {"prompt": [[3, 4]], "allowed_token_ids": [5, 7], "prompt_logprobs": 1, "stream": True, **SAMPLING},
    {
        "prompt": "a",
        "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"},
        "max_tokens": 1,
        "allowed_token_ids": [93],
    },
    {"prompt": "a", "guided_regex": "a{2}b", "truncate_prompt_tokens": 1},
    {"prompt": "a", "guided_choice": ["a", "b"], "bad_words": ["a"]},
    {"prompt": "a", "guided_grammar": 'root ::= "a" root | "b"'},
]
RESPONSE_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [TEXT]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "b"},
]
RESPONSES = [
    {
        "input": RESPONSE_ITEMS,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "f"}]},
        "stream": True,
    },
    {"input": "a", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "reasoning": {"effort": "low"}},
]
TURNS = [
    {"role": "user", "content": [TEXT]},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT], "is_error": True}]},
]
ANTHROPIC = [
    {
        "messages": TURNS,
        "max_tokens": 8,
        "system": [TEXT],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
    {
        "messages": TURNS[:1],
        "max_tokens": 8,
        "thinking": {"type": "enabled", "display": "omitted"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "stream": True,
    },
]
OLLAMA_CALLS = [{"function": {"name": "f", "arguments": {"a": 1}}}]
OLLAMA_MESSAGES = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "thinking": "r", "tool_calls": OLLAMA_CALLS},
    {"role": "tool", "tool_name": "f", "content": "b"},
]
OLLAMA_OPTIONS = {"num_predict": 4, "num_ctx": 500, "repeat_penalty": 1.1, "repeat_last_n": 3, "stop": ["a"]}
GOOD_BODIES = {
    "/api/chat": [{"messages": OLLAMA_MESSAGES, "tools": TOOLS, "options": OLLAMA_OPTIONS, "keep_alive": "1m"}],
    "/api/generate": [{"prompt": "a", "format": SCHEMA, "options": OLLAMA_OPTIONS, "logprobs": True, "stream": False}],
    "/api/embed": [{"input": ["a", "b"], "dimensions": 8, "options": {"num_ctx": 4}}],
    "/api/embeddings": [{"prompt": "a"}],
    "/api/show": [{}],
    "/api/pull": [{}],
    "/v1/chat/completions": CHATS,
    "/v1/completions": COMPLETIONS,
    "/invocations": CHATS + COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/messages": ANTHROPIC,
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": [{"messages": MESSAGES, "tools": TOOLS}, {"prompt": "a", "return_token_strs": True}],
    "/detokenize": [{"tokens": [3, 4]}],
    "/v1/embeddings": [
        {"input": ["a", "b"], "encoding_format": "base64", "embed_dtype": "float16"},
        {"input": [[3, 4]], "dimensions": 8, "truncate_prompt_tokens": 1},
    ],
    **dict.fromkeys(("/score", "/v1/score"), ({"text_1": "a", "text_2": ["a", "b"], "max_tokens_per_doc": 1},)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), ({"query": "a", "documents": ["a", {"text": "b"}]},)),
}

_EDGES = [0, -1, 1, 508, 509, 2**31, 2**63, 2**64, 10**400, 1e308, 1e-320, "", "\ud83e", "\0", "<|im_end|>", "#"]
_WORDS = ["type", "text", "role", "name", "content", "function", "user", "assistant", "object", "$ref", "image_url"]
_VALUES = st.recursive(
    st.sampled_from([None, True, False, *_EDGES, *_WORDS]) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_WORDS), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, body):
    """With up to two of its parts, at any depth, left out or replaced."""
    body = copy.deepcopy(body)
    for _ in range(draw(st.integers(0, 2))):
        if locations := list(_locations(body)):
            owner, key = locations[draw(st.integers(0, len(locations) - 1))]
            if draw(st.integers(0, 4)) == 4:
                del owner[key]
            else:
                owner[key] = draw(_VALUES)
    return body


def _locations(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _locations(value[key])
