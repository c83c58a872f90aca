"""Runs a decoder that has no family here through its Transformers module, over our paged attention."""
