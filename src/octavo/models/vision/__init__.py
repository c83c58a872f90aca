"""Vision towers, and the model that joins one to a decoder."""
