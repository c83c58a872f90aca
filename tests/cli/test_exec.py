import json
import os
import signal
import subprocess
import sys

import pytest

from octavo.cli.main import main

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot replace a process")
EXEC = [sys.executable, "-m", "octavo", "exec"]

PROBE = """
import importlib.metadata as metadata, importlib.util, json, os, sys
loaded_early = [name for name in sys.modules if name.startswith(("octavo", "vllm"))]
is_found = importlib.util.find_spec("vllm") is not None
import vllm.lora.request
from vllm.sampling_params import SamplingParams
import octavo, octavo.lora.request, sitecustomize
try:
    import vllm.absent
except ModuleNotFoundError as error:
    absent = error.name
assert is_found and not loaded_early
assert vllm is octavo and SamplingParams is octavo.SamplingParams
assert sys.modules["vllm.lora.request"] is sys.modules["octavo.lora.request"]
assert vllm.lora.request.__spec__.name == "octavo.lora.request"
assert metadata.version("octavo") == octavo.__version__
folder = os.environ["PYTHONPATH"].split(os.pathsep)[-1]
print(json.dumps({
    "absent": absent,
    "version": metadata.version("vllm"),
    "in the folder": [each.version for each in metadata.distributions(path=[folder])],
    "customised": sitecustomize.RUNS,
    "paths": os.environ["PYTHONPATH"].split(os.pathsep)[1:],
    "arguments": sys.argv[1:],
}))
sys.exit(7)
"""


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    return subprocess.run([*EXEC, *command], capture_output=True, text=True, env=environment)


def test_a_child_gets_octavo_before_an_installed_vllm_and_keeps_the_user_s_setup(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nRUNS = sys.runs = getattr(sys, 'runs', 0) + 1")
    (tmp_path / "vllm.py").write_text("raise SystemExit('the other vllm')")
    (tmp_path / "vllm-0.1.dist-info").mkdir()
    (tmp_path / "vllm-0.1.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.1\n")
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', *sys.argv[1:]]))"
    arguments = ["--config", "a b", "--x.y", "--help"]
    result = run("--", sys.executable, "-c", parent, PROBE, *arguments, PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (7, "")
    assert json.loads(result.stdout) == {
        "absent": "vllm.absent",
        "version": "0.36.0+octavo",
        "in the folder": ["0.1"],
        "customised": 1,
        "paths": [str(tmp_path)],
        "arguments": arguments,
    }


@pytest.mark.slow
def test_a_module_runs_by_vllm_s_name_even_when_nested():
    result = run(*EXEC, sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("usage: octavo serve")


@pytest.mark.slow
def test_a_python_without_octavo_says_so_and_does_not_fall_back(tmp_path):
    (tmp_path / "vllm.py").touch()
    program = "import sys; sys.path[:] = [p for p in sys.path if not os.path.isdir(p + '/octavo')]; "
    program += "sys.meta_path[1:] = [f for f in sys.meta_path if isinstance(f, type)]; import vllm"
    result = run(sys.executable, "-c", "import os; " + program, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1 and "lacks Octavo. Install it there." in result.stderr


@posix_only
def test_the_command_takes_the_process_and_its_signals():
    # `yes` complains of a closed pipe if it has inherited SIGPIPE as ignored.
    command = [*EXEC, "sh", "-c", "yes | head -n 0; echo $$; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (-signal.SIGTERM, b"")


@posix_only
@pytest.mark.slow
def test_a_command_that_cannot_run(tmp_path):
    (tmp_path / "text").touch()
    for name, status in (("absent", 127), ("text", 126)):
        result = run(str(tmp_path / name))
        assert result.returncode == status and result.stderr.startswith(f"octavo error: Cannot run {tmp_path / name}")


@pytest.mark.parametrize("words", [[], ["--"], [""], ["--port", "1", "python"]])
def test_a_command_must_come_first(words, capsys):
    assert main(["exec", *words]) == 2
    assert "Give a command" in capsys.readouterr().err
