"""A real server around a tiny model, whose words a function of the prompt dictates. It keeps what it is sent."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from octavo import AsyncLLM, EngineArgs
from tests.support.app import served_in_process

MODEL = "local"
# Codex offers more kinds of tools to a model whose name it knows.
KNOWN_MODEL = "gpt-5.5"
KEY = "dummy-key"
# A real tokenizer, so that the agents' prompts take as much of the context as they do on a real model.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall within <tool_call></tool_call>:\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclasses.dataclass
class Exchange:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes = b""
    status: int | None = None
    reply: bytes = b""

    def to_json(self) -> str:
        body = json.loads(self.body) if self.body.startswith(b"{") else self.body.decode(errors="replace")
        return json.dumps({**vars(self), "body": body, "reply": self.reply.decode(errors="replace")}, indent=1)


class ScriptedServer:
    def __init__(self, engine: AsyncLLM, url: str) -> None:
        self.url = url
        self.script: Callable[[str], str] = lambda prompt: ""
        self.exchanges: list[Exchange] = []
        self.prompts: list[str] = []
        self.prompt_lengths: list[int] = []
        self._tokenizer = engine.text_tokenizer
        self._run, engine.run = engine.run, self._scripted_run

    def _scripted_run(self, requests):
        (request,) = requests
        self.prompt_lengths.append(len(request.prompt_token_ids))
        prompt = self._tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)
        self.prompts.append(prompt)
        token_ids = self._tokenizer.encode(self.script(prompt) + "<|im_end|>", add_special_tokens=False)

        def dictate(output_ids, logits):
            forced = torch.full_like(logits, -torch.inf)
            forced[token_ids[min(len(output_ids), len(token_ids) - 1)]] = 0
            return forced

        params = request.params.clone()
        params.logits_processors = [dictate]
        return self._run([dataclasses.replace(request, params=params)])

    def recording(self, app):
        async def record(scope, receive, send):
            headers = {name.decode(): value.decode() for name, value in scope["headers"]}
            self.exchanges.append(exchange := Exchange(scope["method"], scope["path"], headers))

            async def receive_and_keep():
                message = await receive()
                exchange.body += message.get("body", b"")
                return message

            async def keep_and_send(message):
                exchange.status = message.get("status", exchange.status)
                exchange.reply += message.get("body", b"")
                await send(message)

            await app(scope, receive_and_keep, keep_and_send)

        return record


@contextmanager
def scripted_server(folder: Path, context: int) -> Iterator[ScriptedServer]:
    disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=context, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    engine = AsyncLLM.from_engine_args(EngineArgs(str(folder), num_threads=1), chat_template=TEMPLATE)
    try:
        with served_in_process(engine, served_model_name=[MODEL, KNOWN_MODEL], api_key=[KEY]) as running:
            server = ScriptedServer(engine, running.url)
            running.server.app.add_middleware(server.recording)
            yield server
    finally:
        engine.shutdown()
