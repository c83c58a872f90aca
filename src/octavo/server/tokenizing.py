"""vLLM's /tokenize and /detokenize."""

from __future__ import annotations

import asyncio
from typing import Any

from pydantic import Field, StrictInt

from octavo.errors import InvalidRequestError
from octavo.server.bodies import ConversationFields, with_tool_messages
from octavo.server.fields import Body
from octavo.server.service import ChatCall, CompletionCall, ModelService


class TokenizeBody(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = Field(None, description="Default: true for a prompt, false for messages.")
    return_token_strs: bool = False

    def to_call(self) -> ChatCall | CompletionCall:
        self.check_other_fields()
        adds = self.messages is None if self.add_special_tokens is None else self.add_special_tokens
        shared: dict[str, Any] = {"model": self.model, "sampling": {}, "stream": False, "add_special_tokens": adds}
        if self.messages is not None and self.prompt is None:
            return ChatCall(messages=with_tool_messages(self.messages), **shared, **self.conversation_fields())
        if self.prompt is not None and self.messages is None:
            return CompletionCall(prompts=[self.prompt], **shared)
        raise InvalidRequestError("The body needs either `prompt` or `messages`.", "prompt")


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[StrictInt]


async def tokenize(service: ModelService, body: TokenizeBody) -> dict[str, Any]:
    token_ids = await service.tokenize(body.to_call())
    spell = service.engine.tokenizer.backend.id_to_token
    return {
        "count": len(token_ids),
        "max_model_len": service.engine.config.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(spell, token_ids)) if body.return_token_strs else None,
    }


async def detokenize(service: ModelService, body: DetokenizeBody) -> dict[str, Any]:
    body.check_other_fields()
    service.check_model(body.model)
    tokenizer = service.engine.tokenizer
    size = max(service.engine.config.vocabulary_size, tokenizer.backend.get_vocab_size())
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < size:
        raise InvalidRequestError(f"`tokens` holds an id outside the model's vocabulary (0 to {size - 1}).", "tokens")
    return {"prompt": await asyncio.to_thread(tokenizer.decode, body.tokens)}
