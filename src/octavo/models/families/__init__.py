"""A file for each `model_type`, whose `describe` turns a config into a spec."""
