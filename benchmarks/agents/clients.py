"""How each agent is set up, and what the model says to make it read and edit the file."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from benchmarks.agents.server import KEY, KNOWN_MODEL, MODEL

TASK = "Change the word in note.txt to upper case."


def call(name: str, **arguments: object) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@dataclass
class Agent(ABC):
    program: ClassVar[str]
    url: str
    context: int
    home: Path
    file: Path
    # The model cannot see it, and the agent must go on all the same.
    image: Path

    @abstractmethod
    def set_up(self) -> tuple[list[str], dict[str, str]]:
        """Writes its settings under `home`. Returns the arguments of its command, and its environment."""

    @abstractmethod
    def read(self, file: Path) -> str: ...

    def look_around(self) -> str:
        """The calls that come before the one that reads the note."""
        return self.read(self.image)

    @abstractmethod
    def edit(self, old: str, new: str) -> str: ...

    def write(self, path: str, text: str) -> str:
        file = self.home / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return str(file)


class Codex(Agent):
    program, model = "codex", MODEL

    def set_up(self):
        self.write(
            ".codex/config.toml",
            f"""
            model = "{self.model}"
            model_provider = "octavo"
            model_context_window = {self.context}
            model_auto_compact_token_limit = {self.context * 5 // 8}
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            otel.metrics_exporter = "none"
            features.plugins = false
            features.apps = false

            [model_providers.octavo]
            name = "Octavo"
            base_url = "{self.url}/v1"
            env_key = "OCTAVO_KEY"
            """,
        )
        return ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK], {"OCTAVO_KEY": KEY}

    def read(self, file):
        return call("exec_command", cmd=f"cat {file.name}")

    def look_around(self):
        return call("view_image", path=str(self.image)) + call("goals__get_goal")

    def edit(self, old, new):
        return call("exec_command", cmd=f"echo {new} > {self.file.name}")


class CodexWithPatches(Codex):
    """It edits through a custom tool, and defers some others until the model searches for them."""

    model = KNOWN_MODEL

    def look_around(self):
        return call("tool_search", query="goal") + call("view_image", path=str(self.image))

    def edit(self, old, new):
        patch = f"*** Begin Patch\n*** Update File: {self.file.name}\n@@\n-{old}\n+{new}\n*** End Patch\n"
        return call("goals__get_goal") + call("apply_patch", input=patch)


class ClaudeCode(Agent):
    program = "claude"

    def set_up(self):
        return ["--print", TASK, "--permission-mode", "acceptEdits"], {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": MODEL,
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def read(self, file):
        return call("Read", file_path=str(file))

    def edit(self, old, new):
        return call("Edit", file_path=str(self.file), old_string=old, new_string=new)


class Opencode(Agent):
    program = "opencode"

    def set_up(self):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": KEY},
            "models": {MODEL: {}},
        }
        settings = {"model": f"octavo/{MODEL}", "provider": {"octavo": provider}, "share": "disabled"}
        self.write(".config/opencode/opencode.json", json.dumps(settings))
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        # It would install its package for plugins from npm.
        return ["run", TASK], {**{f"OPENCODE_DISABLE_{name}": "1" for name in switches}, "npm_config_offline": "true"}

    def read(self, file):
        return call("read", filePath=str(file))

    def edit(self, old, new):
        return call("edit", filePath=str(self.file), oldString=old, newString=new)


class Aider(Agent):
    """It has no tools. It sends the files on its command line, and applies the edits in the model's text."""

    program = "aider"

    def set_up(self):
        # Without these, it fetches a list of models.
        facts = {f"openai/{MODEL}": {"max_input_tokens": self.context, "litellm_provider": "openai", "mode": "chat"}}
        self.write(".aider.model.metadata.json", json.dumps(facts))
        quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-git", "--no-pretty"]
        arguments = ["--model", f"openai/{MODEL}", "--edit-format", "diff", "--yes-always", *quiet]
        environment = {"OPENAI_API_BASE": f"{self.url}/v1", "OPENAI_API_KEY": KEY}
        return [*arguments, "--message", TASK, self.file.name], {**environment, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

    def read(self, file):
        return f"Please add {file.name} to the chat."

    def edit(self, old, new):
        return f"{self.file.name}\n```\n<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```\n{finish(new)}"


def finish(word: str) -> str:
    return f"The note now says {word}."


AGENTS: dict[str, type[Agent]] = {
    "codex": Codex,
    "codex-patch": CodexWithPatches,
    "claude": ClaudeCode,
    "opencode": Opencode,
    "aider": Aider,
}
