"""A tool loop in the formats of Qwen3.5, Gemma 4 and gpt-oss, through the real clients of all three protocols."""

import dataclasses
import json
import shutil

import anthropic
import pytest

from benchmarks.tool_calls import END, vocabularies
from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process
from tests.support.call_templates import TEMPLATES

PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}, "town": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": PARAMETERS}
ARGUMENTS = {"days": 2, "town": "007 é"}
# Reasoning, text, a call, and the token that ends the turn. The checkpoint lists only the first of those tokens.
REPLIES = {
    "qwen3_coder": (
        "Hm é.\n</think>",
        "\n\nSo.",
        "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n<parameter=town>\n007 é\n</parameter>\n"
        "</function>\n</tool_call>",
        END,
    ),
    "gemma4": (
        "<|channel>thought\nHm é.\n<channel|>",
        "So.",
        '<|tool_call>call:weather{days:2,town:<|"|>007 é<|"|>}<tool_call|>',
        "<|tool_response>",
    ),
    "openai": (
        "<|channel|>analysis<|message|>Hm é.<|end|>",
        "<|start|>assistant<|channel|>commentary<|message|>So.<|end|>",
        '<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"days": 2, "town": "007 é"}',
        "<|call|>",
    ),
}
QUESTION = {"role": "user", "content": "Rain?"}


@pytest.fixture(scope="module")
def engine(tiny_llama, tmp_path_factory):
    words, folder = vocabularies()["tokens"], tmp_path_factory.mktemp("formats")
    shutil.copy(f"{tiny_llama}/model.safetensors", folder)
    with open(f"{tiny_llama}/config.json") as file:
        (folder / "config.json").write_text(json.dumps(json.load(file) | {"eos_token_id": words.end_id}))
    (folder / "tokenizer.json").write_text(words.tokenizer.to_json(), encoding="utf-8")
    templates = {"default": TEMPLATES["openai"], **{form: TEMPLATES[form] for form in REPLIES}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    engine = AsyncLLM.from_engine_args(EngineArgs(str(folder), num_threads=1))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module", params=REPLIES)
def server(request, engine):
    """Its model prefers `script`, wherever a constraint allows it. `prompts` has the ids of each request."""
    engine.chat_template.sources["default"] = TEMPLATES[request.param]
    prepare = engine.prepare

    def prefer(made, logits):
        logits[running.script[min(len(made), len(running.script) - 1)]] += 1000
        return logits

    def prepare_with_script(prompt, params, *others):
        prepared = prepare(prompt, dataclasses.replace(params, logits_processors=[prefer]), *others)
        running.prompts.append(prepared.prompt_token_ids)
        return prepared

    with served_in_process(engine) as running, pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "prepare", prepare_with_script)
        running.prompts, running.form = [], request.param
        with anthropic.Anthropic(base_url=running.url, api_key="unused", max_retries=0) as running.anthropic:
            yield running


def chat(server, history, stream, is_forced):
    tools = [{"type": "function", "function": FUNCTION}]
    request = {"model": "", "messages": history, "tools": tools, "reasoning_effort": "xhigh", "max_tokens": 200}
    request["tool_choice"] = "required" if is_forced else "auto"
    if stream:
        with server.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = server.client.chat.completions.create(**request)
    message = reply.choices[0].message
    (call,) = message.tool_calls
    assert reply.choices[0].finish_reason == "tool_calls"
    count = reply.usage.completion_tokens_details.reasoning_tokens
    more = [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Dry"}]
    return (message.reasoning, message.content or "", json.loads(call.function.arguments), count), more


def responses(server, history, stream, is_forced):
    request = {"model": "", "input": history, "tools": [{"type": "function", **FUNCTION}], "max_output_tokens": 200}
    request |= {"reasoning": {"effort": "high"}, "tool_choice": "required" if is_forced else "auto"}
    reply = server.client.responses.create(**request, stream=stream)
    reply = list(reply)[-1].response if stream else reply
    thought, *_, call = reply.output
    count = reply.usage.output_tokens_details.reasoning_tokens
    more = [*reply.output, {"type": "function_call_output", "call_id": call.call_id, "output": "Dry"}]
    return (thought.content[0].text, reply.output_text, json.loads(call.arguments), count), more


def messages(server, history, stream, is_forced):
    request = {"model": "", "messages": history, "tools": [{"name": "weather", "input_schema": PARAMETERS}]}
    request |= {"max_tokens": 200, "output_config": {"effort": "max"}}
    request["tool_choice"] = {"type": "any" if is_forced else "auto"}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**request)
    thought, *texts, call = reply.content
    assert reply.stop_reason == "tool_use"
    count = reply.usage.model_dump()["output_tokens_details"]["thinking_tokens"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Dry"}
    more = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    return (thought.thinking, "".join(block.text for block in texts), call.input, count), more


@pytest.mark.slow
@pytest.mark.parametrize("ask", [chat, responses, messages])
def test_a_tool_loop_goes_on_from_the_tokens_that_the_model_wrote(server, ask):
    def encode(*texts):
        return server.engine.text_tokenizer.encode("".join(texts), add_special_tokens=False)

    thought, text, call, end = REPLIES[server.form]
    server.script = written = encode(thought, text, call, end)
    expected = ("Hm é.", "So.", ARGUMENTS, len(encode(thought)))
    found, more = ask(server, [QUESTION], stream=True, is_forced=False)
    assert found == expected
    first = server.prompts[-1]
    assert server.form != "openai" or server.engine.text_tokenizer.decode(first).startswith("Effort: high")

    if server.form == "qwen3_coder":
        # Qwen3.5's habit.
        thought = thought.removesuffix("</think>")
    server.script = encode(thought, call, END)
    found, _ = ask(server, [QUESTION, *more], stream=False, is_forced=True)
    assert found == ("Hm é.", "", ARGUMENTS, len(encode(thought)))
    assert server.prompts[-1][: len(first) + len(written) - 1] == first + written[:-1]
