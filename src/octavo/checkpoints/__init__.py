"""Finds a model's files, and reads each format into the in-memory forms."""
