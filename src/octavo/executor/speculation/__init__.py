"""Speculative decoding: propose a few draft tokens, and verify them all in one step."""
