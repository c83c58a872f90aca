"""GGUF, the format of llama.cpp: the config, the tokenizer and the weights in one file."""
