"""Shared decoder blocks, and a short file for each family."""
