"""A conversation is not read again, whatever the template does to the replies."""

import pytest
from openai.types.chat import ChatCompletionMessage

from octavo import LLM, SamplingParams
from tests.support.text import english_text
from tests.support.tiny_models import save_family

# Like Qwen's: a reply keeps its reasoning only until the user speaks again, and a tool's result poses as the user.
TEMPLATE = """
{%- set questions = namespace(last=0) %}
{%- for message in messages if message.role != "system" %}
  {%- if message.role == "user" %}{% set questions.last = loop.index %}{% endif %}
{%- endfor %}
{{- "<|im_start|>system\n" + messages[0].content + (tools | tojson) + "<|im_end|>\n" }}
{%- for message in messages[1:] %}
  {%- if message.role == "tool" %}
    {{- "<|im_start|>user\n<tool_response>" + message.content + "</tool_response>" }}
  {%- elif message.role == "assistant" and loop.index > questions.last %}
    {{- "<|im_start|>assistant\n<think>" + message.reasoning_content + "</think>" + message.content }}
  {%- else %}
    {{- "<|im_start|>" + message.role + "\n" + message.content }}
  {%- endif %}
  {{- "<|im_end|>\n" }}
{%- endfor %}
{{- "<|im_start|>assistant\n<think>" }}
"""
PLAIN_TEMPLATE = TEMPLATE.replace("<|im_start|>", "### ").replace("<|im_end|>", "")
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks it up.", "parameters": {}}}]


def count_shared(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


class Client:
    """Checks each prompt against the longest start that it has in common with all that the engine has seen."""

    def __init__(self, llm, template):
        self._llm, self._template, self._seen = llm, template, []
        self._text = english_text()
        # No two of these merge, so a reply's text has the tokens that were generated.
        self._digits = [llm._input_processor.tokenizer.encode(digit, False)[0] for digit in "3579"]

    def say(self, role, length):
        content, self._text = self._text[:length], self._text[length:]
        return {"role": role, "content": content}

    def ask(self, messages):
        """Appends the reply, and gives the number of shared tokens."""
        params = SamplingParams(max_tokens=100, allowed_token_ids=self._digits, seed=len(self._seen))
        [result] = self._llm.chat(messages, params, chat_template=self._template, tools=TOOLS, use_tqdm=False)
        prompt, [reply] = result.prompt_token_ids, result.outputs
        shared = max((count_shared(prompt, seen) for seen in self._seen), default=0)
        assert shared - result.num_cached_tokens <= 64
        self._seen.append([*prompt, *reply.token_ids])
        messages.append(ChatCompletionMessage(role="assistant", content="So.", reasoning_content=reply.text))
        return shared


@pytest.mark.parametrize(
    ("model_type", "template"),
    [
        pytest.param("qwen3_5_text", TEMPLATE, id="state"),
        pytest.param("qwen3_5_text", PLAIN_TEMPLATE, id="state and no control tokens"),
        pytest.param("gemma4_text", TEMPLATE, id="two pools"),
        pytest.param("gpt_oss", TEMPLATE, id="one pool", marks=pytest.mark.slow),
    ],
)
def test_a_loop_of_tool_calls_a_new_question_and_a_second_conversation(tmp_path, model_type, template):
    with LLM(save_family(tmp_path, model_type)) as llm:
        client = Client(llm, template)
        system = client.say("system", 300)
        messages, shared = [system, client.say("user", 300)], []
        for role in ("tool", "tool", "user", "user"):
            shared.append(client.ask(messages))
            messages.append(client.say(role, 200))
        shared += [client.ask(messages), client.ask([system, client.say("user", 300)])]
    first, after_call, after_second_call, after_loop, after_answer, other = shared
    assert first == 0 and 128 < other < after_loop - 100 < after_call - 190 < after_second_call - 290
    assert after_answer > after_loop + 100
