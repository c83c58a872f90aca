"""The `octavo` command. A command's module loads the engine only when it runs."""
