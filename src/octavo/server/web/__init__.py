"""The chat page. Its files in `static` reach the browser as they are, with no build step."""
