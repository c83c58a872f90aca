"""One of vLLM's import paths."""

from octavo.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]
