"""Text in and out: tokenizers, chat templates, detokenising, stop strings, tool calls and reasoning."""
