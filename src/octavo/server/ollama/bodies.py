"""The requests of Ollama's API, and their translation into calls."""

from __future__ import annotations

import re
from collections import deque
from typing import Any, Literal

from pydantic import Field

from octavo.errors import InvalidRequestError
from octavo.sampling_params import StructuredOutputsParams
from octavo.server.errors import client_field_names
from octavo.server.http.fields import Body, Label
from octavo.server.ollama.options import FIELD_NAMES, Options
from octavo.server.openai.pooling_bodies import EmbeddingBody
from octavo.server.openai.translation import Node, image_part, nodes, text_part
from octavo.server.serving.served_model import ChatCall, CompletionCall

# The Go template with which clients turn the model's own off.
_PLAIN_TEMPLATE = re.compile(r"\s*\{\{-?\s*\.Prompt\s*-?\}\}\s*")


class ModelBody(Body):
    model: str | None = None
    keep_alive: float | str | None = None
    options: Options | None = None

    def checked_options(self) -> Options:
        self.check_other_fields()
        options = self.options or Options()
        options.check_other_fields()
        return options


class GenerationBody(ModelBody):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Label | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: Label | None = None
    truncate: bool | None = Field(None, description="A prompt that is too long is refused either way.")
    shift: bool | None = Field(None, description="An answer ends at the end of the context either way.")

    def _call_fields(self, prompt_field: str) -> dict[str, Any]:
        options = self.checked_options()
        sampling = options.sampling()
        if self.logprobs:
            sampling["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        names = {**FIELD_NAMES, "structured_outputs": "format", "logprobs": "top_logprobs", "reasoning_effort": "think"}
        if self.format:
            constraint: dict[str, Any] = {"json_object": True} if self.format == "json" else {"json": self.format}
            with client_field_names(names):
                sampling["structured_outputs"] = StructuredOutputsParams(**constraint)
        return {
            "sampling": sampling,
            "stream": self.stream,
            "cache_salt": self.cache_salt,
            "context_length": options.context_length,
            "field_names": {**names, "prompt": prompt_field, "messages": prompt_field},
        }

    def _chat(self, messages: list[dict[str, Any]], paths: dict[str, str], field: str, **more: Any) -> ChatCall:
        fields = self._call_fields(field)
        fields["field_names"] |= paths
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return ChatCall(
            messages=messages,
            add_special_tokens=False,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_variables={"enable_thinking": self.think} if isinstance(self.think, bool) else None,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            **fields,
            **more,
        )


class OllamaChatBody(GenerationBody):
    messages: list[Any] = Field([], description="With none, the model is only loaded.")
    tools: list[dict[str, Any]] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_call(self) -> ChatCall:
        messages, calls = [], _Calls()
        paths: dict[str, str] = {}
        for node in nodes(self.messages, "messages"):
            images = node.get("images", list) or []
            message = {
                "role": node.need("role", str).lower(),
                "content": _content(node.get("content", str) or "", images, f"{node.path}.images"),
                "reasoning": node.get("thinking", str) or None,
            }
            paths |= {f"{node.path}.content[{index}]": f"{node.path}.images[{index}]" for index in range(len(images))}
            if node.get("tool_calls", list):
                message["tool_calls"] = calls.read(node)
            elif message["role"] == "tool":
                message |= calls.answer(node)
            messages.append(message)
        return self._chat(messages, paths, "messages", tools=self.tools or None)


class OllamaGenerateBody(GenerationBody):
    prompt: str = Field("", description="With no prompt, suffix or images, the model is only loaded.")
    suffix: str = ""
    system: str = ""
    images: list[str] = Field([])
    raw: bool = False
    template: str = ""
    context: list[Any] = Field([])

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def to_call(self) -> ChatCall | CompletionCall:
        if self.context:
            raise InvalidRequestError("Octavo does not support `context`. Send the history to /api/chat.", "context")
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template):
            raise InvalidRequestError("Octavo runs no Go `template`. Write the prompt out, and set `raw`.", "template")
        if self.raw or self.template or self.suffix:
            for name in ("system", "images", "think"):
                if getattr(self, name):
                    raise InvalidRequestError(
                        f"`{name}` needs a chat template, and none is applied with `raw`, `template` or `suffix`, or "
                        "for a base model.",
                        name,
                    )
            fields = self._call_fields("prompt")
            return CompletionCall(
                prompts=[self.prompt], suffix=self.suffix, add_special_tokens=True, default_max_tokens=None, **fields
            )
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        paths = {f"messages[{len(messages)}].content[{index}]": f"images[{index}]" for index in range(len(self.images))}
        messages.append({"role": "user", "content": _content(self.prompt, self.images, "images")})
        return self._chat(messages, paths, "prompt")


class OllamaEmbedBody(ModelBody):
    input: str | list[str] = Field([], description="With none, the model is only loaded.")
    truncate: bool = True
    dimensions: int = 0

    def to_embedding(self, max_model_len: int) -> EmbeddingBody:
        limit = self.checked_options().context_length
        if limit is not None and limit < max_model_len and not self.truncate:
            raise InvalidRequestError("`options.num_ctx` needs `truncate`. Drop one of them.", "options.num_ctx")
        return EmbeddingBody.model_construct(
            model=self.model,
            input=self.input,
            truncate_prompt_tokens=min(limit or max_model_len, max_model_len) if self.truncate else None,
            dimensions=self.dimensions or None,
            normalize=True,
        )


class OllamaEmbeddingsBody(ModelBody):
    """The older route, for one text."""

    prompt: str = ""


class _Calls:
    """Templates pair a result with its call by id, and Ollama's clients send the tool's name or nothing."""

    def __init__(self) -> None:
        self._count = 0
        # Of the last message with calls: the name of each that is unanswered by its id, and the ids by name.
        self._names: dict[str, str] = {}
        self._ids: dict[str | None, deque[str]] = {}

    def read(self, message: Node) -> list[dict[str, Any]]:
        calls, self._names, self._ids = [], {}, {}
        for call in message.children("tool_calls"):
            function = call.child("function")
            # Mistral's templates demand nine letters or digits.
            call_id, name = call.get("id", str) or f"call{self._count:05}", function.need("name", str)
            self._count += 1
            self._names[call_id] = name
            for key in (name, None):
                self._ids.setdefault(key, deque()).append(call_id)
            arguments = function.values.get("arguments")
            calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        return calls

    def answer(self, message: Node) -> dict[str, Any]:
        call_id, name = message.get("tool_call_id", str), message.get("tool_name", str) or None
        if call_id not in self._names:
            ids = self._ids.get(name) or self._ids.get(None, deque())
            while ids and ids[0] not in self._names:
                ids.popleft()
            call_id = ids[0] if ids else call_id or "call00000"
        return {"tool_call_id": call_id, "name": self._names.pop(call_id or "", name)}


def _content(text: str, images: list[Any], field: str) -> str | list[dict[str, Any]]:
    """An image is base64 and never a URL, so nothing is fetched."""
    if not images:
        return text
    if not all(isinstance(image, str) for image in images):
        raise InvalidRequestError(f"`{field}` must be a list of images in base64.", field)
    parts = [image_part(image if image.startswith("data:") else f"data:;base64,{image}") for image in images]
    return [*parts, text_part(text)] if text else parts
