"""What a newcomer meets: the short help, llama.cpp's flags, the chat's editor and the choice of PyTorch."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from octavo.cli import chat, llama_cpp_flags, serve
from octavo.cli.command_line import CommandParser, UsageError
from octavo.cli.main import parse
from octavo.cli.terminal import Piece

PASTE, ALT_ENTER = "\x1b[200~{}\x1b[201~", "\x1b\r"


def shown_help(capsys, *arguments):
    with pytest.raises(SystemExit):
        parse(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize("command", ["serve", "chat", "list", "pull", "doctor", "run-batch"])
def test_the_help_is_short_until_all_is_asked_for(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "120")
    short, whole = shown_help(capsys, command, "--help"), shown_help(capsys, command, "--help=all")
    assert len(short.splitlines()) < 35 and "--help=all" in short
    assert "--block-size" in whole and "--block-size" not in short


def test_each_flag_of_llama_cpp_gets_ours():
    own = CommandParser("serve", "", serve.GROUPS)._flags
    for flag, advice in llama_cpp_flags._BY_FLAG.items():
        with pytest.raises(UsageError, match=f"{flag} is a flag of llama.cpp"):
            parse(["serve", "m", flag, "8"])
        assert set(re.findall(r"--[a-z-]+", advice)) <= own.keys()
    with pytest.raises(UsageError, match="Use --max-model-len"):
        parse(["serve", "m", "--ctx_size=4096"])


@pytest.mark.skipif(sys.platform == "win32", reason="Its console is not the captured stream.")
def test_the_editor_keeps_a_paste_whole_and_has_commands(monkeypatch, capsys):
    asked = []

    def ask(messages):
        asked.append([message["content"] for message in messages])
        yield Piece("ok", "stop")

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    typed = [PASTE.format("one\rtwo"), f"a{ALT_ENTER}b", "/clear", "/oops", "/etc/hosts?", "/bye", "unread"]
    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\r".join([*typed, ""]))
        chat._Conversation(ask, [{"role": "system", "content": "S"}]).run(None)
    assert asked == [["S", "one\ntwo"], ["S", "one\ntwo", "ok", "a\nb"], ["S", "/etc/hosts?"]]
    assert "There is no command /oops" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the default build has no CUDA.")
def test_make_takes_the_cpu_build_of_torch_where_there_is_one_and_no_gpu(tmp_path, monkeypatch):
    choose_torch = runpy.run_path(Path(__file__).parents[2] / "build_support" / "choose_torch.py")["choose_torch"]
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    for name in ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("os.path.exists", lambda path, exists=Path.exists: "/proc/" not in path and exists(Path(path)))
    assert choose_torch(tmp_path.as_uri()) == ["torch"]
    (tmp_path / "torch").mkdir()
    links = (f'<a href="torch-{version}-py3-none-any.whl">w</a>' for version in ("2.9.0+cpu", "2.10.0+cpu", "2.11.0"))
    (tmp_path / "torch" / "index.html").write_text("".join(links))
    assert choose_torch(tmp_path.as_uri())[:3] == ["torch==2.10.0+cpu", "--extra-index-url", tmp_path.as_uri()]
    (tmp_path / "nvidia-smi").touch(0o755)
    assert choose_torch(tmp_path.as_uri()) == ["torch"]
