"""Runs the scheduler's steps on a model."""
