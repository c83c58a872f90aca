"""The in-memory forms of a weight."""
