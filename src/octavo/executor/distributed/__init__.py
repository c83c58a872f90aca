"""Runs one model in several processes, on one machine or many."""
