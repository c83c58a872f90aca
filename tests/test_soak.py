"""A short run of benchmarks/soak, and proof that it can fail."""

import os
import sys

import pytest

from benchmarks.soak.plan import make_plan
from benchmarks.soak.run import soak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The soak reads /proc.")

REQUESTS, CLIENTS = 400, 50
# Python runs this as it starts. It breaks only the server, and not the processes that the server starts.
FAULTS = """
import itertools, sys

if "serve" in sys.orig_argv:
    from octavo.scheduler.scheduler import Scheduler

    add, complete = Scheduler.add, Scheduler.complete
    hoard, added, ended = [], itertools.count(), itertools.count()

    def add_and_leak(scheduler, sequence):
        hoard.append(b"x" * 300_000)
        if next(added) == 0:
            scheduler.cache.pools[0].allocate(1)
        add(scheduler, sequence)

    def complete_and_misspeak(scheduler, step, results):
        updates = complete(scheduler, step, results)
        for update in updates:
            if update.finish_reason == "length" and update.token_ids and not update.logprobs and next(ended) % 20 == 0:
                update.token_ids = [*update.token_ids[:-1], update.token_ids[-1] % 400 + 1]
        return updates

    Scheduler.add, Scheduler.complete = add_and_leak, complete_and_misspeak
"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return make_plan(tmp_path_factory.mktemp("soak"), REQUESTS, seed=0)


@pytest.mark.slow
def test_a_short_soak(plan):
    report = soak(plan, CLIENTS)
    assert not report.failures, "\n".join(report.failures + report.figures)
    assert report.counts["answered"] + report.counts["refused"] + report.counts["left"] == REQUESTS


@pytest.mark.slow
def test_the_soak_notices_wrong_tokens_a_lost_block_and_a_leak(plan, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    failures = "\n".join(soak(plan, CLIENTS, cleanup_seconds=0).failures)
    assert "differs from the one that it gets alone" in failures
    assert "of the cache is still held" in failures
    assert "The server's memory grows" in failures
