"""A served model, and the calls and generations that every protocol's requests become."""
