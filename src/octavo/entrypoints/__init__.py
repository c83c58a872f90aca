"""`LLM`, and the module paths under which vLLM has its commands."""
