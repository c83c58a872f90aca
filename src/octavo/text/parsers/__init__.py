"""From a reply's text to its reasoning, content and tool calls."""
