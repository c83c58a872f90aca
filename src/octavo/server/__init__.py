"""The HTTP server: OpenAI's routes, on a path from prompt to events that knows no protocol."""
