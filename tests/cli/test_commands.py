import io
import signal
import socket
import subprocess
import sys

import openai
import pytest

import octavo
from octavo.cli.main import main, parse
from octavo.entrypoints.llm import LLM
from octavo.server.listen_options import ListenOptions
from tests.support.server import running_server

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}."


def test_help_and_version_load_nothing_heavy():
    for arguments, words in [(["serve", "--help"], "--max-model-len"), (["--version"], octavo.__version__)]:
        command = [sys.executable, "-X", "importtime", "-m", "octavo", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert words in result.stdout
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "argparse" in imported
        assert not imported & {"torch", "transformers", "fastapi"}


def test_host_comes_from_the_flag_then_the_environment(monkeypatch):
    monkeypatch.delenv("OCTAVO_HOST", raising=False)
    options = parse(["serve", "m"]).build(ListenOptions)
    assert (options.host, options.port) == ("127.0.0.1", 8000)
    monkeypatch.setenv("OCTAVO_HOST", "::1")
    assert parse(["serve", "m"]).build(ListenOptions).host == "::1"
    assert parse(["serve", "m", "--host", "localhost"]).build(ListenOptions).host == "localhost"


def test_busy_port_is_reported_before_the_model_is_looked_at(tmp_path, capsys):
    arguments = ["serve", str(tmp_path), "--host", "127.0.0.1", "--port"]
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert main([*arguments, str(other.getsockname()[1])]) == 1
    assert "is in use" in capsys.readouterr().err
    assert main([*arguments, "0"]) == 1
    assert "config.json" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process.")
@pytest.mark.slow
def test_ctrl_c_ends_running_streams_and_the_server_without_a_traceback(tiny_llama):
    flags = ["--hf-overrides", '{"max_position_embeddings": 50000}', "--num-threads", "1"]
    with running_server(tiny_llama, *flags) as server:
        stream = server.client.completions.create(
            model=tiny_llama, prompt="a", max_tokens=None, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="engine"):
            list(stream)
        server.wait_for_log(None)
        assert server.process.wait() == 130
        assert "Traceback" not in "".join(server.log)


def test_chat_remembers_the_conversation_from_piped_input(smollm2, monkeypatch, capsys):
    lines = "My name is Ada. Say only hello.\n\nWhat is my name?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    monkeypatch.setattr(LLM, "get_default_sampling_params", lambda _: octavo.SamplingParams(temperature=0))
    flags = ["--max-model-len", "128", "--num-threads", "1", "--system-prompt", "Be brief."]
    assert main(["chat", smollm2, *flags]) == 0
    assert "Ada" in capsys.readouterr().out.splitlines()[-1]


@pytest.fixture
def tiny_chat(tiny_llama, monkeypatch):
    """Runs a chat in which every answer goes on until the context is full. Returns the messages sent."""
    sent, stream = [], LLM.stream

    def run(lines, wrap=lambda outputs: outputs):
        def recording_stream(llm, messages, params):
            params.ignore_eos = True
            outputs = stream(llm, messages, params)
            sent.append([(message["role"], message["content"]) for message in messages])
            return wrap(outputs)

        monkeypatch.setattr(LLM, "stream", recording_stream)
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        flags = ["--max-model-len", "64", "--system-prompt", "S", "--chat-template", PLAIN_TEMPLATE]
        assert main(["chat", tiny_llama, "--num-threads", "1", *flags]) == 0
        # The first call only checks the template.
        return sent[1:]

    return run


def test_full_context_forgets_old_turns_but_not_the_system_prompt(tiny_chat, capsys):
    long_question = "\x01" * 60
    assert tiny_chat(["one", long_question]) == [
        [("system", "S"), ("user", "one")],
        [("system", "S"), ("user", long_question)],
    ]
    notes = capsys.readouterr().err
    assert "the answer ends here" in notes
    assert "oldest 2 messages are forgotten" in notes


def test_ctrl_c_stops_one_answer_and_a_huge_message_loses_no_history(tiny_chat, capsys):
    def interrupt(outputs):
        output = next(outputs)
        outputs.close()
        output.outputs[0].text, output.outputs[0].finish_reason = "so far", None
        yield output
        raise KeyboardInterrupt

    sent = tiny_chat(["one", "\x01" * 100, "two"], interrupt)
    assert sent[-1] == [("system", "S"), ("user", "one"), ("assistant", "so far"), ("user", "two")]
    printed = capsys.readouterr()
    assert printed.out == "so far\nso far\n"
    assert "too long" in printed.err
