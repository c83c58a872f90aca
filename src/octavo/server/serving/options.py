"""How the server presents its model. The command line takes these as flags."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from octavo.checkpoints.gguf.naming import gguf_model_name
from octavo.config.arguments import EngineArgs, option
from octavo.config.validation import check_fields
from octavo.errors import ConfigurationError
from octavo.lora.request import LoRARequest

_LORA_MODULE_KEYS = ("name", "path", "base_model_name")


@dataclass(kw_only=True)
class ServerOptions:
    served_model_name: list[str] | None = option(
        None, "The model's names in the API. Replies carry the first. Default: MODEL, or a GGUF file's own name."
    )
    aliases: list[str] | None = option(None, "More names for the model, beside those.")
    lora_modules: list[str] | None = option(
        None, 'Adapters that a request can name as its model, each as name=path or {"name": ..., "path": ...}.'
    )
    # The engine reads this one as it starts, so that a bad template is refused before the weights load.
    chat_template: str | None = option(None, "A Jinja template or its file, in place of the model's.")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "How the template gets a message's content: as a string, or as OpenAI's list of parts."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "Variables for the template. A request's chat_template_kwargs override them."
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template, which is a program.")
    enable_tokenizer_info_endpoint: bool = option(False, "Serve /tokenizer_info, which shows the chat template.")
    response_role: str = option("assistant", "The role of a new message in a chat reply.")
    enable_auto_tool_choice: bool = option(True, "Let the model decide whether to call a tool.")
    tool_call_parser: str | None = option(None, "The format of the model's tool calls. Default: from the template.")
    reasoning_parser: str | None = option(None, "The format of the model's reasoning. Default: from the template.")
    enable_prompt_tokens_details: bool = option(True, "Report cached prompt tokens in a reply's usage.")
    return_tokens_as_token_ids: bool = option(False, "Write the tokens in logprobs as token_id:N.")
    enable_log_requests: bool = option(False, "Log each request's id and parameters, and at level DEBUG its prompt.")

    def __post_init__(self) -> None:
        if isinstance(self.served_model_name, str):
            self.served_model_name = [self.served_model_name]
        if isinstance(self.lora_modules, str):
            self.lora_modules = [self.lora_modules]
        check_fields(self)
        _read_lora_modules(self.lora_modules)
        # Imported here so that `--help` need not load the tokenizer and template libraries.
        from octavo.text.reply_plan import ParserChoice

        ParserChoice.check_names(self.tool_call_parser, self.reasoning_parser)

    def model_names(self, arguments: EngineArgs) -> list[str]:
        is_file = os.path.isfile(os.path.expanduser(arguments.model))
        own = gguf_model_name(os.path.basename(arguments.model)) if is_file else arguments.model
        return [*(self.served_model_name or [own]), *(self.aliases or ())]

    def unlisted_names(self, arguments: EngineArgs) -> list[str]:
        """A request may name a GGUF file by the path that the server was given."""
        return [] if self.served_model_name else [arguments.model]

    def adapters(self, arguments: EngineArgs) -> dict[str, LoRARequest]:
        """`lora_modules`, by name."""
        requests = _read_lora_modules(self.lora_modules)
        if requests and not arguments.enable_lora:
            raise ConfigurationError("--lora-modules needs --enable-lora.")
        for name in self.model_names(arguments):
            if name in requests:
                raise ConfigurationError(f"--lora-modules has {name!r}, which is the model's name. Choose another.")
        return requests


def _read_lora_modules(words: Sequence[str] | None) -> dict[str, LoRARequest]:
    """Each word of --lora-modules is name=path, a JSON object, or a JSON list of those objects."""
    requests: dict[str, LoRARequest] = {}
    for word in words or ():
        for module in _read_word(word):
            name = module["name"]
            if name in requests:
                raise ConfigurationError(f"lora_modules has the name {name!r} twice. Give each adapter its own.")
            requests[name] = LoRARequest(name, len(requests) + 1, module["path"], module.get("base_model_name"))
    return requests


def _read_word(word: str) -> list[dict[str, str]]:
    if word.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(word)
        except ValueError as error:
            raise ConfigurationError(f"lora_modules has {reprlib.repr(word)}, which is not JSON: {error}") from None
    else:
        name, _, path = word.partition("=")
        value = {"name": name, "path": path}
    modules = value if isinstance(value, list) else [value]
    if not all(map(_is_module, modules)):
        raise ConfigurationError(
            f'lora_modules has {word!r:.200}. Write name=path, or {{"name": ..., "path": ...}}, '
            "whose only other key is base_model_name."
        )
    return modules


def _is_module(module: object) -> bool:
    if not isinstance(module, dict):
        return False
    given = {key: value for key, value in module.items() if value is not None}
    has_text = all(isinstance(value, str) and value for value in given.values())
    return has_text and {"name", "path"} <= given.keys() <= set(_LORA_MODULE_KEYS)
