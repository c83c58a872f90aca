"""Typed settings, resolved once."""
