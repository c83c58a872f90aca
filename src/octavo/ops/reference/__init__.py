"""The back end in plain PyTorch: the oracle for the others, and the fallback."""
