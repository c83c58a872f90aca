"""`make gpu-check` itself. The tests that it runs are elsewhere in this suite."""

import re
import subprocess
import sys

import pytest

from benchmarks.gpu import speed, suites
from benchmarks.gpu.checkpoints import Sizes
from tests.support.cuda import HAS_GPU

pytestmark = pytest.mark.slow
TESTS = """
import os, time, pytest
def test_first(): assert 1 + 1 == 3, "the sum is off"
def test_second(): pytest.skip("needs a later GPU")
@pytest.mark.parametrize("form", ["int4, zero points"])
def test_third(form): pass
"""


def test_it_goes_on_after_a_failure_and_reports_each_outcome(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "ROOT", tmp_path)
    (tmp_path / "test_some_kernel.py").write_text(TESTS)
    section = suites.run(["."], 60)
    text = "\n".join(section.lines)
    assert section.has_failed
    assert "| some kernel | 1 | 1 | 1 | 0 |" in text
    assert "Left out: needs a later GPU" in text and "the sum is off" in text

    (tmp_path / "test_some_kernel.py").write_text("import os\ndef test_crash(): os._exit(3)")
    section = suites.run(["."], 60)
    assert section.has_failed and "| some kernel | 0 | 0 | 0 | 1 |" in section.lines


def test_every_format_and_the_peer_are_timed():
    section = speed.measure_model(Sizes(1, 128, 256, 2, 1, 512), "cuda" if HAS_GPU else "cpu", 600)
    text = "\n".join(section.lines)
    assert not section.has_failed, text
    assert re.findall(r"(?m)^\| (\w+ ?\w*) \|(?: [\d.,]+%? \|){5} [\d.]+x \|$", text) == ["16 bits", "FP8", "4 bits"]


@pytest.mark.skipif(HAS_GPU, reason="is for a machine with no GPU")
def test_without_a_gpu_it_says_what_it_left_out(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "speed", "--report", tmp_path / "report.md"]
    subprocess.run(command, cwd=suites.ROOT, check=True, capture_output=True)
    report = (tmp_path / "report.md").read_text()
    assert "No GPU was found" in report and "## Speed: left out" in report
