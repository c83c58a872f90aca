"""One running server for these tests. A test can dictate its model's words, and read its prompts."""

import dataclasses
import http.client
import json
import threading
from contextlib import aclosing, closing

import anthropic
import pytest
import torch
import uvicorn

from octavo import AsyncLLM, EngineArgs
from octavo.server.app import build_app
from octavo.server.http.address import listen, reserve
from tests.support.app import registry_of
from tests.support.server import PATIENCE_SECONDS, connect

NAME = 'tiny"} 1\n# HELP \\n{é,'
TEMPLATE = (
    "{% if tools %}Call within <tool_call></tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ ' ' + reasoning_effort if reasoning_effort }}]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


class Served:
    name = NAME

    def __init__(self, engine, url):
        self.engine = engine
        self.url = url
        self.openai = connect(url).with_options(_extra_kwargs={"_strict_response_validation": True})
        self.anthropic = anthropic.Anthropic(
            base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE_SECONDS, _strict_response_validation=True
        )
        self.script = self.failure = self.request = None
        self._run, engine.run = engine.run, self._scripted_run

    @property
    def prompt(self):
        return self.engine.text_tokenizer.decode(self.request.prompt_token_ids, skip_special_tokens=False)

    def send(self, path, body=None):
        """An open connection whose reply has not been read."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)
        content = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
        return closing(connection)

    def fetch(self, path, body=None):
        with self.send(path, body) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def events(self, path, body):
        """The stream as it is on the wire."""
        status, text = self.fetch(path, {**body, "stream": True})
        assert status == 200, text
        events = []
        for chunk in text.removesuffix("\n\n").split("\n\n"):
            name, data = chunk.splitlines()
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
        return events

    async def _scripted_run(self, requests):
        (self.request,) = requests
        if self.script is not None:
            token_ids = self.engine.text_tokenizer.encode(self.script + "<|im_end|>", add_special_tokens=False)

            def dictate(output_ids, logits):
                forced = torch.full_like(logits, -torch.inf)
                forced[token_ids[min(len(output_ids), len(token_ids) - 1)]] = 0
                return forced

            params = self.request.params.clone()
            params.logits_processors = [dictate]
            requests = [dataclasses.replace(self.request, params=params)]
        async with aclosing(self._run(requests)) as outputs:
            async for output in outputs:
                if self.failure is not None and output.finished:
                    raise self.failure
                yield output


@pytest.fixture(scope="session")
def shared_server(tiny_llama):
    arguments = EngineArgs(tiny_llama, hf_overrides={"max_position_embeddings": 50_000}, max_num_seqs=3, num_threads=1)
    engine = AsyncLLM.from_engine_args(arguments, chat_template=TEMPLATE)
    app = build_app(registry_of(engine, served_model_name=[NAME, "tiny"]))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with reserve("127.0.0.1", 0) as reserved:
        served = Served(engine, listen(reserved))
        thread = threading.Thread(target=server.run, args=([reserved],), daemon=True)
        thread.start()
        with served.openai, served.anthropic:
            yield served
        server.should_exit = True
        engine.shutdown()
        thread.join()


@pytest.fixture
def served(shared_server):
    shared_server.script = shared_server.failure = None
    return shared_server
