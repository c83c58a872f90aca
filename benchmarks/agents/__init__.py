"""Has real coding agents read a file, edit it and finish, against a server whose model is scripted.

    python -m benchmarks.agents [codex codex-patch claude opencode aider] [--path FOLDER] [--save FOLDER]

Install the agents first, as docs/agents.md says. Each runs with an empty home and working folder, a dummy key, and its
telemetry and updates switched off. The file holds a random word, so the script can edit it only if the agent has
brought its text into the prompt.
"""
