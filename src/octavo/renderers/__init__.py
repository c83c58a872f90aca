"""One of vLLM's import paths."""
