"""Connections, bodies, JSON and streams."""
