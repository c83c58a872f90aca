"""Ranks as threads of the test's process."""

import threading
from concurrent.futures import Future


def in_threads(function, items):
    """Each call's result. Unlike a pool's threads, one that a failed peer has left waiting does not block the exit."""

    def call(item, future):
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)

    futures = [Future() for _ in items]
    for pair in zip(items, futures, strict=True):
        threading.Thread(target=call, args=pair, daemon=True).start()
    return [future.result(60) for future in futures]
