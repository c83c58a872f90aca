import shutil
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from octavo.checkpoints import hub_retries
from octavo.cli import loading, serve
from octavo.cli.main import main
from tests.support.hub import running_hub


@pytest.fixture
def hub_waits(monkeypatch):
    """The seconds of each wait for a busy Hub, which takes no time."""
    waits = []
    monkeypatch.setattr(hub_retries, "time", SimpleNamespace(time=time.time, sleep=waits.append))
    return waits


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_llama, hub_waits):
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.repositories["a/llama"] = tiny_llama
        yield hub


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def refusal(capfd, monkeypatch):
    """Runs `octavo serve`, which must fail with one short line, and gives that line."""

    @contextmanager
    def never_serving(*arguments):
        with loading.running_models(*arguments):
            pytest.fail("The model has started.")
            yield

    monkeypatch.setattr(serve, "running_models", never_serving)

    def run(*arguments):
        capfd.readouterr()
        assert main(["serve", "--host", "127.0.0.1", "--port", "0", "--device", "cpu", *map(str, arguments)]) == 1
        log, mark, message = capfd.readouterr().err.partition("octavo error: ")
        assert mark and "Traceback" not in log
        assert message.count("\n") == 1 and len(message) < 800, message
        return message

    return run
