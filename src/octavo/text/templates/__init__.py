"""From a conversation to a prompt's text."""
