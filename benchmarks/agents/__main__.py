import argparse
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from PIL import Image

import benchmarks.agents
from benchmarks.agents.clients import AGENTS, Agent, finish
from benchmarks.agents.server import ScriptedServer, scripted_server

PATIENCE_SECONDS = 180
MAX_REQUESTS = 24
SUMMARY = "I have read long files, and the note is next."


def reply(agent: Agent, server: ScriptedServer, overflows: bool, prompt: str) -> str:
    """The model's next words. All that it knows of the file comes from the prompt."""
    if len(server.prompt_lengths) > MAX_REQUESTS:
        return "I give up."
    if overflows and SUMMARY not in prompt:
        if "summary" in prompt.rpartition("<|im_start|>user")[2]:
            return f"<summary>{SUMMARY}</summary>"
        if "<tool_call>" in prompt:
            # Each is new, since an agent may decline to read a file twice.
            files = [agent.file.with_name(f"long-{len(server.prompts)}{letter}.txt") for letter in "ab"]
            for file in files:
                file.write_text("1234567890 and some words, 1234567890\n" * 240)
            return "".join(map(agent.read, files))
    if edited := re.search(r"WORD-[0-9A-F]{8}", prompt):
        return finish(edited[0])
    if word := re.search(r"word-[0-9a-f]{8}", prompt):
        return f"<think>I have the word.</think>{agent.edit(word[0], word[0].upper())}"
    # An agent also asks for such things as a title.
    return f"I will read it.{agent.look_around()}{agent.read(agent.file)}" if "<tool_call>" in prompt else "A note"


def run(command: list[str], folder: Path, environment: dict[str, str]) -> tuple[int, str]:
    """The exit status and the output. Whatever the command started ends with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return process.wait(), output.read()


def try_agent(name: str, server: ScriptedServer, folder: Path, options: argparse.Namespace) -> bool:
    path = os.pathsep.join([*(str(each.resolve()) for each in options.path), os.environ["PATH"]])
    if (program := shutil.which(AGENTS[name].program, path=path)) is None:
        print(f"{name}: FAILED: it is not installed. Give its folder with --path.")
        return False
    home, work = folder / name / "home", folder / name / "work"
    for each in (home, work):
        each.mkdir(parents=True)
    word = f"word-{secrets.token_hex(4)}"
    agent = AGENTS[name](server.url, options.context, home, work / "note.txt", work / "red.png")
    Image.new("RGB", (32, 32), "red").save(agent.image)
    agent.file.write_text(f"{word}\n")
    arguments, environment = agent.set_up()
    # With the server as their proxy, which refuses such requests, the agents ask nothing of any other host.
    proxies = {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}
    environment |= {"PATH": path, "HOME": str(home), **proxies, **{key.upper(): url for key, url in proxies.items()}}
    version = re.search(r"\d+(\.\d+)+", run([program, "--version"], work, environment)[1])
    server.script, server.exchanges, server.prompts, server.prompt_lengths = (
        partial(reply, agent, server, options.overflow),
        [],
        [],
        [],
    )
    status, output = run([program, *arguments], work, environment)

    posts = [exchange for exchange in server.exchanges if exchange.method == "POST"]
    checks = {
        "read": any(word in prompt for prompt in server.prompts),
        "edited": agent.file.read_text() == f"{word.upper()}\n",
        # opencode's status tells of an error even if it has recovered from it.
        "finished": (status == 0 or options.overflow) and finish(word.upper()) in output,
    }
    if options.overflow:
        checks["compacted"] = any(SUMMARY in prompt for prompt in server.prompts)
    else:
        # Codex's words for a call that matches none of its tools.
        checks["knew every tool"] = not any("unsupported call" in prompt for prompt in server.prompts)
        checks["never refused"] = all(exchange.status == 200 for exchange in posts)
    verdict = ", ".join(check if is_met else f"NOT {check}" for check, is_met in checks.items())
    print(f"{name} {version and version[0]}: {verdict}. Tokens in its prompts: {server.prompt_lengths}", flush=True)
    if not all(checks.values()):
        print(output[-2000:])
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        (options.save / f"{name}.log").write_text(output)
        for number, exchange in enumerate(server.exchanges):
            (options.save / f"{name}-{number:02}.json").write_text(exchange.to_json())
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.agents", description=benchmarks.agents.__doc__.splitlines()[0]
    )
    parser.add_argument("agents", nargs="*", help=f"Default: {' '.join(AGENTS)}.")
    parser.add_argument("--path", type=Path, action="append", default=[], help="A folder with agents' commands.")
    parser.add_argument("--save", type=Path, help="A folder for each request and reply, and each agent's output.")
    parser.add_argument("--context", type=int, default=32768, help="The model's context, in tokens.")
    parser.add_argument(
        "--overflow",
        action="store_true",
        help="First fill the context, so that the agent must compact. Leaves aider out.",
    )
    options = parser.parse_args()
    if unknown := set(options.agents) - set(AGENTS):
        parser.error(f"There is no agent {unknown.pop()!r}. Choose from: {', '.join(AGENTS)}.")
    names = [
        name for name in AGENTS if name in (options.agents or AGENTS) and not (options.overflow and name == "aider")
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        with scripted_server(folder / "model", options.context) as server:
            passed = [try_agent(agent, server, folder, options) for agent in names]
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
