import subprocess
import sys

import pytest

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError
from octavo.ops.interface import AttentionSpec
from octavo.ops.selection import select_ops

LAYERS = [AttentionSpec(2, 2, 64, 1.0)]


def test_the_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("OCTAVO_CPU_ISA", "portable")
    assert select_ops(EngineArgs("m", num_threads=1), LAYERS).description == "cpu (portable, 1 thread)"
    monkeypatch.setenv("OCTAVO_CPU_ISA", "mmx")
    with pytest.raises(ConfigurationError, match=r"runs only: .*portable"):
        select_ops(EngineArgs("m"), LAYERS)


def test_what_the_kernels_lack_falls_back_or_is_refused(caplog):
    layers = [AttentionSpec(1, 1, 1024, 1.0)]
    assert select_ops(EngineArgs("m"), layers).description.startswith("reference")
    assert "1024" in caplog.text
    with pytest.raises(ConfigurationError, match="head sizes up to"):
        select_ops(EngineArgs("m", backend="cpu"), layers)


def test_the_kernels_load_without_torch():
    script = "import sys; sys.modules['torch'] = None; from octavo.ops.cpu import _native; print(_native.MAX_HEAD_SIZE)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "512"
