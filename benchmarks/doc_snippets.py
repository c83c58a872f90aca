"""Runs the examples, and the Python and shell snippets of README.md and docs/, exactly as they are written.

A snippet that needs more than a CPU, the small models below and a server of this script's own is never run. It is
listed with the reason, and its imports or its flags are checked. The snippets use port 8000, which must be free.
"""

import argparse
import ast
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from octavo.cli.main import parse

ROOT = Path(__file__).parents[1]
SERVED_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = {
    SERVED_MODEL,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
}
OBSTACLES = {
    r"\bMODEL\b|script\.py|[\s\"=]\./|\.(png|json|jsonl|yaml|gguf)\b": "it names a placeholder model or file",
    r"://(?!(localhost|127\.0\.0\.1):8000[/\"])|--(host|port|uds|url|base-url)\b": "it names another host or port",
    r"\b(ray|cuda)\b|FLASHINFER|parallel.size|\s-[tpd]p\b": "it needs several devices, a GPU or a cluster",
}
HUB_NAME = re.compile(r"(?<![\w/.:-])(?!application/)[\w-]+/[\w.-]+")
CLIENT = re.compile(r":8000|^octavo (complete|bench serve|chat$|chat -)")


@dataclass(frozen=True)
class Snippet:
    place: str
    is_python: bool
    text: str


def find_snippets() -> Iterator[Snippet]:
    """A Python block is one snippet, and so is each command of a shell block."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text("utf-8")
        for block in re.finditer(r"^```(python|sh|bash)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            line = text.count("\n", 0, block.start()) + 1
            place = f"{page.relative_to(ROOT)}:{line}"
            if block[1] == "python":
                yield Snippet(place, True, block[2])
                continue
            for command in block[2].replace("\\\n", "").splitlines():
                if command := re.sub(r"(^|\s+)# .*", "", command):
                    yield Snippet(place, False, command)
    for example in sorted(ROOT.glob("examples/*.py")):
        yield Snippet(str(example.relative_to(ROOT)), True, example.read_text("utf-8"))


def find_obstacle(snippet: Snippet) -> str | None:
    """Why the snippet must not be run, or None."""
    if not snippet.is_python and not re.match(r"(\w+=\S+ )*octavo |curl localhost:8000/", snippet.text):
        return "it is not a command of Octavo's, or a request to its server"
    for pattern, reason in OBSTACLES.items():
        if re.search(pattern, snippet.text):
            return reason
    if snippet.is_python and "import " not in snippet.text:
        return "it is a fragment of a program"
    if names := set(HUB_NAME.findall(snippet.text)) - MODELS:
        return f"it needs {', '.join(sorted(names))}"
    return None


def check_without_running(snippet: Snippet) -> str:
    """Returns what was checked."""
    if snippet.is_python:
        imports = [node for node in ast.parse(snippet.text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        exec(compile(ast.Module(imports, []), snippet.place, "exec"), {})
        return "parsed"
    # What follows `exec` is another program's command line.
    if command := re.match(r"(?:\w+=\S+ )*octavo (?!exec )(.*)", snippet.text):
        parse(shlex.split(command[1]))
        return "parsed"
    return "skipped"


@contextmanager
def serving(command: str) -> Iterator[None]:
    """Waits for the server's own log line, so that no request goes to another program that holds the port."""
    with subprocess.Popen(shlex.split(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            log = ""
            while "serving on" not in log:
                if not (line := server.stdout.readline()):
                    raise RuntimeError(log)
                log += line
            yield
        finally:
            server.terminate()
            server.communicate()


def run(snippet: Snippet) -> None:
    if snippet.text.startswith("octavo serve"):
        with serving(snippet.text):
            return
    command = [sys.executable, "-c", snippet.text] if snippet.is_python else shlex.split(snippet.text)
    result = subprocess.run(command, input="Hello\n", capture_output=True, text=True, timeout=1800)
    # curl succeeds whatever the reply's status is.
    if result.returncode or result.stdout.startswith('{"error"'):
        raise RuntimeError(result.stdout + result.stderr)


def check(snippet: Snippet, may_run: bool) -> bool:
    obstacle = find_obstacle(snippet)
    try:
        if may_run and not obstacle:
            run(snippet)
            outcome, note = "ran", ""
        else:
            outcome, note = check_without_running(snippet), obstacle or "it would be run"
    except Exception as error:
        outcome, note = "FAILED", str(error)[-2000:]
    name = "Python" if snippet.is_python else snippet.text[:90]
    print(f"{outcome:8}{snippet.place}  {name}" + f"\n{'':10}{note}" * bool(note), flush=True)
    return outcome != "FAILED"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.doc_snippets", description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only the snippets whose file name has this text")
    parser.add_argument("--no-run", action="store_true", help="only check imports and flags")
    arguments = parser.parse_args()
    snippets = [snippet for snippet in find_snippets() if arguments.k in snippet.place]
    clients = [snippet for snippet in snippets if CLIENT.search(snippet.text) and not find_obstacle(snippet)]
    may_run = not arguments.no_run
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["OCTAVO_HOST"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        passed = [check(snippet, may_run) for snippet in snippets if snippet not in clients]
        # Nothing reads the server's log meanwhile, and a line for each request would fill the pipe.
        command = f"octavo serve {SERVED_MODEL} --disable-uvicorn-access-log --disable-log-stats"
        with serving(command) if clients and may_run else nullcontext():
            passed += [check(snippet, may_run) for snippet in clients]
        os.chdir(ROOT)
    print(f"{passed.count(False)} of {len(passed)} snippets failed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
