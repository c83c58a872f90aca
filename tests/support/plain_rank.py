"""A `Rank` without a model or torch, which starts in an instant and misbehaves on request."""

import ctypes
import os
import subprocess
import sys
import time

from octavo.errors import CheckpointError, InvalidRequestError

PROCESSORS_AT_IMPORT = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


class ForeignError(Exception):
    """Cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class NarrowError(CheckpointError):
    def __init__(self, name, count):
        super().__init__(f"{name} lacks {count} bytes")


class Rank:
    progress = collective_count = 0

    def echo(self, value):
        return value

    def process_id(self):
        return os.getpid()

    def processors(self):
        """At import, and of each thread now."""
        threads = os.listdir("/proc/self/task")
        return [PROCESSORS_AT_IMPORT, *(sorted(os.sched_getaffinity(int(thread))) for thread in threads)]

    def chatter(self):
        print("from Python: \u4f60\u597d")
        os.write(1, b"from C: \xff\n")
        subprocess.run([sys.executable, "-S", "-c", "print('from a child', repr(open(0).read()))"], check=True)
        return "intact"

    def fail(self, kind):
        raise {
            "ours": InvalidRequestError("too long", "prompt"),
            "narrow": NarrowError("a.bin", 3),
            "foreign": ForeignError("this", "that"),
        }[kind]

    def unpicklable(self):
        return lambda: None

    def exit(self, code):
        print("last words", file=sys.stderr)
        os._exit(code)

    def start_child(self):
        return subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"]).pid

    def sleep(self):
        print("sleeping")
        time.sleep(60)

    def work_for_ever(self):
        while True:
            self.progress += 1
            time.sleep(0.01)

    def hang_with_the_gil(self):
        print("hanging")
        while True:
            ctypes.PyDLL(None).sleep(60)
