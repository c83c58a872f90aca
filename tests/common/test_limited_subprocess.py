"""The processes that run clients' programs."""

import subprocess
import sys

import psutil
import pytest

from tests.support.processes import survivors
from tests.support.waiting import wait_until

JOB = """
import os, pathlib, time

def start():
    return os.getpid

def start_endless():
    return lambda: pathlib.Path("begun").touch() or time.sleep(600)
"""
FORK = """
import os
import job
from octavo.common.limited_subprocess import LimitedSubprocesses

jobs = LimitedSubprocesses(job.start)
helper = jobs.run()
if not os.fork():
    os._exit(jobs.run() == helper)
print(os.wait()[1], jobs.run() == helper)
"""
ENDLESS = """
import job
from octavo.common.limited_subprocess import LimitedSubprocesses

LimitedSubprocesses(job.start_endless).run()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork.")
def test_a_fork_neither_shares_nor_ends_its_parent_s_process(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    result = subprocess.run([sys.executable, "-c", FORK], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (result.stdout.split(), result.stderr) == (["0", "True"], "")


def test_a_job_does_not_outlive_its_parent(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    with subprocess.Popen([sys.executable, "-c", ENDLESS], cwd=tmp_path) as parent:
        try:
            wait_until((tmp_path / "begun").exists)
            helpers = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert helpers and not survivors(helpers)
