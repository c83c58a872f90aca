"""OpenAI's routes and wire types, with vLLM's additions."""
