"""Builds the tokenizer that a GGUF file describes."""

from __future__ import annotations

from typing import Any

from tokenizers import AddedToken, processors

from octavo.checkpoints.gguf.header import Metadata
from octavo.checkpoints.gguf.tokenizer_models import build_tokenizer
from octavo.checkpoints.gguf.tokens import CONTROL, UNKNOWN, USER_DEFINED, Tokens
from octavo.config.settings import EmbeddedTokenizer

_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def read_tokenizer(metadata: Metadata) -> EmbeddedTokenizer:
    tokens = Tokens(metadata)
    backend, adds_bos = build_tokenizer(metadata, tokens)
    backend.add_tokens(_added_tokens(metadata, tokens))
    settings: dict[str, Any] = {**tokens.named, "chat_template": _chat_templates(metadata)}
    if tokens.is_for_encoder:
        backend.post_processor = _encoder_frame(metadata, tokens)
        return EmbeddedTokenizer(backend, settings)
    # Gemma 4 needs one, and its first files say otherwise.
    is_gemma4 = metadata.find("tokenizer.ggml.model", str) == "gemma4"
    adds_bos = is_gemma4 or metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    settings["add_bos_token"] = adds_bos and "bos_token" in tokens.named
    settings["add_eos_token"] = metadata.get("tokenizer.ggml.add_eos_token", bool, False)
    return EmbeddedTokenizer(backend, settings)


def _added_tokens(metadata: Metadata, tokens: Tokens) -> list[AddedToken]:
    # The file does not say that Phi-3's markers swallow the white space after them. llama.cpp goes by name too.
    names = f"{metadata.find('general.architecture', str)} {metadata.find('general.name', str)}".lower()
    strips = metadata.find("tokenizer.ggml.model", str) == "llama" and ("phi3" in names or "phi-3" in names)
    return [
        AddedToken(
            text,
            special=kind != USER_DEFINED,
            normalized=False,
            # Nor that an encoder's mask stands for a word with the space before it.
            lstrip=text == tokens.named.get("mask_token"),
            rstrip=strips and text not in _PHI3_UNSTRIPPED,
        )
        for text, kind in zip(tokens.texts, tokens.types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]


def _encoder_frame(metadata: Metadata, tokens: Tokens) -> processors.PostProcessor:
    """Every encoder's text lies between two markers, under whichever names the converter knew them."""
    is_wordpiece = metadata.find("tokenizer.ggml.model", str) == "bert"
    # WordPiece's markers have defaults, which a stated `bos` must come before.
    first = tokens.require_id("bos_token", "cls_token")
    last = tokens.require_id(*(("sep_token",) if is_wordpiece else ("eos_token", "sep_token")))
    return processors.BertProcessing((tokens.texts[last], last), (tokens.texts[first], first))


def _chat_templates(metadata: Metadata) -> str | dict[str, str] | None:
    default = metadata.find("tokenizer.chat_template", str)
    names = metadata.get_list("tokenizer.chat_templates", str, [])
    others = {name: metadata.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return {"default": default, **others} if default and others else default or others or None
