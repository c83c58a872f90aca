"""Waits for what another thread or process will bring about."""

import time

PATIENCE_SECONDS = 180


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never came about."
        time.sleep(0.01)
