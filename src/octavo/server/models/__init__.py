"""The models that a server offers: their names, their memory, and their loading and unloading."""
