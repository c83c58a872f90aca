"""From a prompt to its text: validation, the engine with its text work, and the thread that runs it."""
