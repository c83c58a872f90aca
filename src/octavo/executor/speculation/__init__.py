"""Speculative decoding: guess a few tokens, and check them all in one step."""
