"""What a listing says of a model, loaded or not."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.config.settings import WeightSummary
from octavo.server.serving.served_model import ServedModel
from octavo.text.reply_plan import ParserChoice
from octavo.text.templates.chat_template import ChatTemplate
from octavo.text.templates.fill_in_middle import find_fim_format
from octavo.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelFacts:
    # The operator's name for it, which for a model that was found is no path.
    root: str
    family: str
    hidden_size: int | None
    weights: WeightSummary
    max_model_len: int
    # In Ollama's words, with "rerank" for a model that scores pairs of texts.
    capabilities: tuple[str, ...]
    # As seconds since 1970.
    created: int

    @classmethod
    def of_loaded(cls, model: ServedModel) -> ModelFacts:
        engine, config = model.engine, model.engine.config
        return cls(
            config.source.name,
            str(config.source.config.get("model_type", "")),
            config.source.config.get("hidden_size"),
            config.weights,
            config.max_model_len,
            list_capabilities(
                config.tasks, engine.text_tokenizer, engine.chat_template, model.parsers, model.reads_images
            ),
            model.created,
        )


def list_capabilities(
    tasks: tuple[str, ...], tokenizer: Tokenizer, template: ChatTemplate, parsers: ParserChoice, reads_images: bool
) -> tuple[str, ...]:
    if "generate" not in tasks:
        return ("embedding", "rerank") if "embed" in tasks else ("rerank",)
    has = {
        "completion": True,
        "tools": bool(template.source(None, has_tools=True)),
        "thinking": parsers.reasoning_format is not None,
        "vision": reads_images,
        "insert": find_fim_format(tokenizer) is not None,
    }
    return tuple(name for name, is_able in has.items() if is_able)
