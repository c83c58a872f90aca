"""`AsyncLLM` and `LLMEngine`, with input processing, output processing and the engine's thread."""
