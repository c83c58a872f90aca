import threading
from types import SimpleNamespace

from octavo.engine import time_slices
from octavo.engine.time_slices import TimeSlices
from tests.support.waiting import wait_until


def test_a_stream_gets_as_much_time_as_a_long_step_takes(monkeypatch):
    clock, slices, steps = SimpleNamespace(now=0.0), TimeSlices(), []
    monkeypatch.setattr(time_slices, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(name, seconds, count):
        for _ in range(count):
            slices.wait_for_turn(name)
            wait_until(lambda: len(slices._queue) == 2 or not all(thread.is_alive() for thread in threads))
            steps.append(name)
            clock.now += seconds
        slices.give_up(name)

    threads = [threading.Thread(target=run, args=each) for each in (("P", 4, 3), ("s", 1, 8))]
    slices.wait_for_turn("P")
    for thread in reversed(threads):
        thread.start()
    for thread in threads:
        thread.join()
    assert "".join(steps) == "PssssPssssP"
