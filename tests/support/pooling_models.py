"""Tiny seeded models that embed or score, and their sentence-transformers files."""

import json
from pathlib import Path

from tokenizers import processors
from transformers import AutoConfig, AutoModel

from tests.support.tiny_models import SIZES, randomize, tiny_tokenizer

ENCODERS = ("bert", "roberta", "xlm-roberta", "nomic_bert", "modernbert")
MARK_SECOND_TEXT = ("bert", "nomic_bert")


def save_pooling_model(folder, model_type="bert", kind=AutoModel, **settings):
    """Returns Transformers' model."""
    sizes = {**SIZES, "max_position_embeddings": 130, "pad_token_id": 1}
    if model_type == "xlm-roberta":
        sizes["type_vocab_size"] = 1
    if model_type == "nomic_bert":
        del sizes["num_key_value_heads"]
    if model_type == "modernbert":
        del sizes["num_key_value_heads"]
        sizes |= {"local_attention": 10, "cls_token_id": 0, "sep_token_id": 2}
    model = randomize(kind.from_config(AutoConfig.for_model(model_type, **{**sizes, **settings}))).eval()
    model.save_pretrained(folder)
    tokenizer, second = tiny_tokenizer(), int(model_type in MARK_SECOND_TEXT)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <|im_end|>",
        pair=f"<s> $A <|im_end|> $B:{second} <|im_end|>:{second}",
        special_tokens=[("<s>", 0), ("<|im_end|>", 2)],
    )
    tokenizer.save_pretrained(folder)
    return model


def write_modules(folder, *modules):
    """Each is a class's name and its config, and follows the Transformer."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        entries.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            Path(folder, entries[-1]["path"]).mkdir(exist_ok=True)
            Path(folder, entries[-1]["path"], "config.json").write_text(json.dumps(config))
    Path(folder, "modules.json").write_text(json.dumps(entries))
