"""The commands that speak OpenAI's formats."""
