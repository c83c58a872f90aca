"""The import paths under which vLLM has its commands."""
