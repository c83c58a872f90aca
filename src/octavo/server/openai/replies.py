"""Writes a generation's events as OpenAI's replies: one JSON body, or a stream of chunks."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from octavo.server.errors import describe_error
from octavo.server.http.json_writing import ToJson, event_json
from octavo.server.openai.bodies import ChatBody, CompletionBody, GenerationBody
from octavo.server.openai.logprobs import LogprobWriter, write_prompt_logprobs
from octavo.server.serving.generation import Delta, Generation, Usage
from octavo.server.serving.served_model import ServedModel
from octavo.text.reply_plan import ToolCallPiece

_DONE = "data: [DONE]\n\n"
# Fields of vLLM's replies, for features that Octavo refuses.
_NEVER_SET = dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "metrics"))
_NEVER_SET_IN_CHOICE = dict.fromkeys(("routed_experts", "weight_versions"))
_NULLS = '"logprobs":null,"finish_reason":null,"stop_reason":null,"token_ids":null'
_VALUES_A_CHOICE = 16
_VALUES_A_LOGPROB = 4
# What takes the time and memory of one value.
_IDS_A_VALUE = 4
_CHARACTERS_A_VALUE = 32


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # What `_streamed_choice` gives for text alone. Most chunks are that, and the encoder is slow to start.
    plain_choice: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationBody, generation: Generation) -> None:
        self._generation = generation
        self._is_stream = body.stream
        self._values_a_token = 1 + _logprob_values(generation.params.logprobs)
        writes_ids = body.return_tokens_as_token_ids
        if writes_ids is None:
            writes_ids = model.options.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(model.engine.text_tokenizer, writes_ids)
        self._returns_ids = body.return_token_ids
        self._details_prompt = model.options.enable_prompt_tokens_details
        options = body.stream_options
        self._ends_with_usage = options is not None and options.include_usage
        self._repeats_usage = options is not None and options.include_usage and options.continuous_usage_stats
        self._started_choices: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{generation.id}",
            "object": self.body_object,
            "created": int(time.time()),
            "model": generation.adapter_name or model.names[0],
        }
        # What all chunks share is written once.
        self._chunk_head = f'data: {event_json({**self._head, "object": self.chunk_object})[:-1]},"choices":['

    @abstractmethod
    def repeated_value_count(self) -> int:
        """How many values the prompts will add to what is in memory at once."""

    @abstractmethod
    def _prompt_value_count(self, choice: int) -> int: ...

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> dict[str, Any]: ...

    @abstractmethod
    def _first_chunks(self, delta: Delta, to_json: ToJson) -> str: ...

    @abstractmethod
    def _streamed_choice(self, delta: Delta) -> dict[str, Any]: ...

    def value_count(self, delta: Delta) -> int:
        count = _VALUES_A_CHOICE + len(delta.token_ids) * self._values_a_token
        return count if delta.choice in self._started_choices else count + self._prompt_value_count(delta.choice)

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        whole = [self._whole_choice(choice) | _NEVER_SET_IN_CHOICE for choice in choices]
        return {**self._head, "choices": whole, "usage": self._usage(), **_NEVER_SET}

    def chunk(self, delta: Delta, to_json: ToJson) -> str:
        is_plain = not (
            delta.reasoning or delta.tool_calls or delta.finish_reason or delta.logprobs or self._returns_ids
        )
        if is_plain and not delta.text:
            return ""
        if delta.choice in self._started_choices:
            if is_plain:
                return self._chunk(self.plain_choice % (delta.choice, event_json(delta.text)))
            return self._chunk(to_json(self._streamed_choice(delta)))
        self._started_choices.add(delta.choice)
        return self._first_chunks(delta, to_json)

    def idle_chunk(self) -> str:
        return ": keep-alive\n\n"

    def last_chunk(self, to_json: ToJson) -> str:
        if not self._ends_with_usage:
            return _DONE
        return f'{self._chunk_head}],"usage":{to_json(self._usage())}}}\n\n{_DONE}'

    def error_chunk(self, error: Exception) -> str:
        return f"data: {event_json(describe_error(error)[1])}\n\n{_DONE}"

    def _chunk(self, choice: str, more_fields: str = "", usage: Usage | None = None) -> str:
        if self._repeats_usage:
            more_fields += f',"usage":{event_json(self._usage(usage))}'
        return f"{self._chunk_head}{choice}]{more_fields}}}\n\n"

    def _choice(self, delta: Delta, key: str, content: object, logprobs: dict[str, Any] | None) -> dict[str, Any]:
        choice = {"index": delta.choice, key: content, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        # vLLM's own fields are null and not absent, since the `openai` client raises on reading an absent one.
        return choice | {"stop_reason": delta.stop_reason, "token_ids": delta.token_ids if self._returns_ids else None}

    def _prompt_fields(self, choice: int, with_logprobs: bool) -> dict[str, Any]:
        generation = self._generation
        return {
            "prompt_token_ids": generation.prompt_token_ids(choice) if self._returns_ids else None,
            "prompt_logprobs": write_prompt_logprobs(generation.prompt_logprobs(choice)) if with_logprobs else None,
        }

    def _prompt_fields_value_count(self, choice: int) -> int:
        length = len(self._generation.prompt_token_ids(choice))
        ids = length // _IDS_A_VALUE if self._returns_ids else 0
        return ids + length * _logprob_values(self._generation.params.prompt_logprobs)

    def _usage(self, usage: Usage | None = None) -> dict[str, Any]:
        usage = usage or self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens} if self._details_prompt else None,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"
    plain_choice = '{"index":%d,"text":%s,' + _NULLS + ',"prompt_token_ids":null}'

    def __init__(self, model: ServedModel, body: CompletionBody, generation: Generation) -> None:
        super().__init__(model, body, generation)
        self._body = body
        self._text_offsets: dict[int, int] = {}

    def repeated_value_count(self) -> int:
        once = sum(map(self._prompt_value_count, self._generation.first_choices()))
        return once if self._is_stream else once * self._generation.params.n

    def _prompt_value_count(self, choice: int) -> int:
        echoed = len(self._generation.prompt_token_ids(choice)) // _IDS_A_VALUE if self._body.echo else 0
        return echoed + self._prompt_fields_value_count(choice)

    def _whole_choice(self, delta: Delta) -> dict[str, Any]:
        choice = self._echoed_choice(delta) if self._body.echo else self._streamed_choice(delta)
        return choice | self._prompt_fields(delta.choice, self._body.prompt_logprobs is not None)

    def _first_chunks(self, delta: Delta, to_json: ToJson) -> str:
        return self._chunk(to_json(self._whole_choice(delta)))

    def _streamed_choice(self, delta: Delta) -> dict[str, Any]:
        logprobs = None
        if delta.logprobs:
            offset = self._text_offsets.get(delta.choice, 0)
            logprobs = self._logprobs.for_completion(delta.token_ids, delta.logprobs, offset)
            self._text_offsets[delta.choice] = offset + self._logprobs.width(delta.token_ids)
        return self._choice(delta, "text", delta.text, logprobs) | {"prompt_token_ids": None}

    def _echoed_choice(self, delta: Delta) -> dict[str, Any]:
        prompt = self._generation.prompt_text(delta.choice)
        self._text_offsets[delta.choice] = len(prompt)
        choice = self._streamed_choice(delta)
        choice["text"] = prompt + delta.text
        if self._body.logprobs is not None:
            token_ids = self._generation.prompt_token_ids(delta.choice)
            # The tokenizer may have put a BOS or a space before the text.
            offset = min(0, len(prompt) - self._logprobs.width(token_ids))
            positions = self._generation.prompt_logprobs(delta.choice) or ()
            echoed, made = self._logprobs.for_completion(token_ids, positions, offset), choice["logprobs"] or {}
            choice["logprobs"] = {key: values + made.get(key, []) for key, values in echoed.items()}
        return choice


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    plain_choice = '{"index":%d,"delta":{"content":%s},' + _NULLS + "}"

    def __init__(self, model: ServedModel, body: ChatBody, generation: Generation) -> None:
        super().__init__(model, body, generation)
        self._top_count = None if body.top_logprobs == -1 else body.top_logprobs
        self._shows_reasoning = body.include_reasoning
        self._has_functions = bool(body.functions)
        self._scores_prompt = body.prompt_logprobs is not None or (body.echo and body.logprobs)
        last = body.messages[-1]
        self._role = last["role"] if body.continue_final_message else model.options.response_role
        self._echo = _message_text(last) if body.echo and last["role"] == self._role else ""

    def repeated_value_count(self) -> int:
        copies = 1 if self._is_stream else self._generation.params.n
        return copies * len(self._echo) // _CHARACTERS_A_VALUE + self._prompt_fields_value_count(0)

    def _prompt_value_count(self, choice: int) -> int:
        fields = self._prompt_fields_value_count(0) if self._is_stream or not choice else 0
        return len(self._echo) // _CHARACTERS_A_VALUE + fields

    def body(self, choices: list[Delta]) -> dict[str, Any]:
        return super().body(choices) | self._prompt_fields(0, self._scores_prompt) | {"prompt_text": None}

    def _whole_choice(self, delta: Delta) -> dict[str, Any]:
        content = self._echo + delta.text
        message = {
            "role": self._role,
            "content": content if content or not delta.tool_calls else None,
            "refusal": None,
            "reasoning": None,
            "reasoning_content": None,
            **self._parsed_fields(delta, streamed=False),
        }
        return self._chat_choice(delta, "message", message)

    def _first_chunks(self, delta: Delta, to_json: ToJson) -> str:
        role = {"role": self._role, "content": self._echo}
        opening = self._choice(Delta(delta.choice, "", [], None, None, None), "delta", role, None)
        prompt = self._prompt_fields(delta.choice, self._scores_prompt)
        more_fields = "".join(f',"{name}":{to_json(value)}' for name, value in prompt.items())
        # The role is no token, so its chunk counts none.
        usage = replace(self._generation.usage, completion_tokens=0, reasoning_tokens=0)
        return self._chunk(to_json(opening), more_fields, usage) + self._chunk(to_json(self._streamed_choice(delta)))

    def _streamed_choice(self, delta: Delta) -> dict[str, Any]:
        content: dict[str, Any] = {"content": delta.text}
        if delta.reasoning or delta.tool_calls:
            # Clients take any content, even empty, for the end of the reasoning.
            content = (content if delta.text else {}) | self._parsed_fields(delta, streamed=True)
        return self._chat_choice(delta, "delta", content)

    def _chat_choice(self, delta: Delta, key: str, content: dict[str, Any]) -> dict[str, Any]:
        logprobs = self._logprobs.for_chat(delta.token_ids, delta.logprobs, self._top_count) if delta.logprobs else None
        choice = self._choice(delta, key, content, logprobs)
        if self._has_functions and delta.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def _parsed_fields(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if delta.reasoning and self._shows_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls and self._has_functions:
            arguments = "".join(piece.arguments for piece in delta.tool_calls)
            fields["function_call"] = {**_function(delta.tool_calls[0]), "arguments": arguments}
        elif delta.tool_calls:
            fields["tool_calls"] = [_tool_call(piece, streamed) for piece in delta.tool_calls]
        return fields


def _logprob_values(top_count: int | None) -> int:
    return 0 if top_count is None else (1 + top_count) * _VALUES_A_LOGPROB


def _function(piece: ToolCallPiece) -> dict[str, Any]:
    return {"arguments": piece.arguments} if piece.name is None else {"name": piece.name, "arguments": piece.arguments}


def _tool_call(piece: ToolCallPiece, streamed: bool) -> dict[str, Any]:
    call: dict[str, Any] = {"index": piece.index} if streamed else {}
    if piece.id is not None:
        call |= {"id": piece.id, "type": "function"}
    return call | {"function": _function(piece)}


def _message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else part.get("text", "") for part in content)
