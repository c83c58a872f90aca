"""Reads the matrices of quantised safetensors checkpoints: a file for each format."""
