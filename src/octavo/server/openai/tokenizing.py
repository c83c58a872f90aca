"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import Field, StrictInt

from octavo.errors import InvalidRequestError
from octavo.server.http.fields import Body
from octavo.server.http.request_context import RequestContext, post
from octavo.server.http.responses import JsonBody, json_response
from octavo.server.openai.bodies import ConversationFields
from octavo.server.serving.served_model import ChatCall, CompletionCall, ServedModel

# The tokenizer's own lists, as it decodes.
_BYTES_A_DECODED_TOKEN = 128


class TokenizeBody(ConversationFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = Field(None, description="Default: true for a prompt, false for messages.")
    return_token_strs: bool = False
    # A chat's body may be sent as it is. These two change no token of its prompt.
    response_format: dict[str, Any] | None = None
    cache_salt: str | None = None

    def to_call(self) -> ChatCall | CompletionCall:
        self.check_other_fields()
        adds = self.messages is None if self.add_special_tokens is None else self.add_special_tokens
        shared: dict[str, Any] = {"sampling": {}, "stream": False, "add_special_tokens": adds}
        if self.messages is not None and self.prompt is None:
            return ChatCall(messages=self.messages, **shared, **self.conversation_fields())
        if self.prompt is not None and self.messages is None:
            return CompletionCall(prompts=[self.prompt], **shared)
        raise InvalidRequestError("The body needs either `prompt` or `messages`.", "prompt")


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[StrictInt]


def describe_tokenizer(model: ServedModel) -> dict[str, Any]:
    settings = model.engine.text_tokenizer.settings
    # Some configs hold the paths that the files had on their author's machine, and others get those of this one.
    info = {name: _plain(value) for name, value in settings.items() if not name.endswith(("_file", "name_or_path"))}
    # A GGUF file names no class.
    info["tokenizer_class"] = settings.get("tokenizer_class") or "PreTrainedTokenizerFast"
    info.pop("chat_template", None)
    if template := model.engine.chat_template.source(None, has_tools=False):
        info["chat_template"] = template
    return info


def _plain(value: Any) -> Any:
    """With each added token as its text."""
    if isinstance(value, dict):
        return value["content"] if "content" in value else {key: _plain(inner) for key, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def add_routes(app: FastAPI) -> None:
    @app.get("/tokenizer_info")
    async def show_tokenizer(request: Request) -> Response:
        models = request.app.state.models
        entry = await models.resolve(request.query_params.get("model"))
        if not entry.options.enable_tokenizer_info_endpoint:
            raise HTTPException(404, "This route needs a server started with --enable-tokenizer-info-endpoint.")
        model = await models.manager.acquire(entry)
        try:
            return JsonBody(describe_tokenizer(model))
        finally:
            models.manager.release(entry)

    @post(app, "/tokenize", queues=False)
    async def tokenize_prompt(body: TokenizeBody, context: RequestContext) -> Response:
        model = await context.use_model(body.model)
        token_ids = await model.tokenize(body, context.reservation)

        def describe() -> dict[str, Any]:
            to_string = model.engine.text_tokenizer.backend.id_to_token
            return {
                "count": len(token_ids),
                "max_model_len": model.engine.config.max_model_len,
                "tokens": token_ids,
                # Unlike `map`, a loop lets other threads run.
                "token_strs": [to_string(token_id) for token_id in token_ids] if body.return_token_strs else None,
            }

        return await json_response(context.reservation, describe, len(token_ids))

    @post(app, "/detokenize", queues=False)
    async def detokenize_tokens(body: DetokenizeBody, context: RequestContext) -> Response:
        model = await context.use_model(body.model)

        def decode() -> str:
            body.check_other_fields()
            size = model.token_id_count
            if not all(0 <= token_id < size for token_id in body.tokens):
                raise InvalidRequestError(
                    f"`tokens` holds an id outside the model's vocabulary (0 to {size - 1}).", "tokens"
                )
            return model.engine.text_tokenizer.decode(body.tokens)

        context.reservation.hold_bytes(len(body.tokens) * _BYTES_A_DECODED_TOKEN)
        text = await context.reservation.prepare(decode)
        return await json_response(context.reservation, lambda: {"prompt": text}, len(body.tokens))
