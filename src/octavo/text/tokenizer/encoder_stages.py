"""The stages that Transformers' BertTokenizer and XLMRobertaTokenizer put around a file's vocabulary."""

from __future__ import annotations

import base64
import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

# The special tokens of each class, by the class's name.
ENCODER_TOKENS = {
    "BertTokenizer": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "XLMRobertaTokenizer": {
        **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
        **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
        **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
    },
}


def has_usual_model(class_name: str, backend: tokenizers.Tokenizer, named_tokens: dict[str, str]) -> bool:
    """Whether the file's model is the one that the class would build, with the class's special tokens."""
    model = backend.model
    for name, token in ENCODER_TOKENS[class_name].items():
        if named_tokens.get(name, token) != token or model.token_to_id(token) is None:
            return False
    if class_name == "XLMRobertaTokenizer":
        has_byte_tokens = model.token_to_id("<0x00>") is not None
        return isinstance(model, models.Unigram) and model.token_to_id("<unk>") == 3 and not has_byte_tokens
    if not isinstance(model, models.WordPiece):
        return False
    return (model.unk_token, model.continuing_subword_prefix, model.max_input_chars_per_word) == ("[UNK]", "##", 100)


def set_encoder_stages(class_name: str, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    """Gives the class's special tokens. `backend` comes with the file's normaliser."""
    if class_name == "BertTokenizer":
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        first, last, second_text = "[CLS]", "[SEP]", "$B:1 [SEP]:1"
    else:
        scheme = "always" if settings.get("add_prefix_space", True) else "never"
        backend.normalizer = _character_map(backend.normalizer)
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(words)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        first, last, second_text = "<s>", "</s>", "</s> $B </s>"
    backend.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {last}",
        pair=f"{first} $A {last} {second_text}",
        special_tokens=[(token, backend.token_to_id(token)) for token in (first, last)],
    )
    return ENCODER_TOKENS[class_name]


def _character_map(normalizer: Any) -> Any:
    """SentencePiece's own table, without the steps around it."""
    state = {} if normalizer is None else json.loads(normalizer.__getstate__())
    for step in state.get("normalizers", [state]):
        if step.get("type") == "Precompiled":
            return normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
    return normalizers.Sequence([])
