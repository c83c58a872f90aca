"""Anthropic's routes and wire types."""
