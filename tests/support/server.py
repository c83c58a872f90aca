"""Starts a real `octavo serve` on a free loopback port."""

import queue
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import openai

PATIENCE_SECONDS = 180


class Server:
    def __init__(self, process):
        self.process = process
        # The lines that `wait_for_log` has read so far.
        self.log = []
        self.url = self.client = self.model = None
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read_log, daemon=True).start()

    def wait_for_log(self, pattern):
        """The match in the first unread line that has one. With None, reads to the end of the log."""
        while (line := self._lines.get(timeout=PATIENCE_SECONDS)) is not None:
            self.log.append(line)
            if pattern is not None and (match := re.search(pattern, line)):
                return match
        assert pattern is None, f"The server ended without logging {pattern!r}:\n{''.join(self.log)}"
        return None

    def _read_log(self):
        with self.process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)


@contextmanager
def running_server(model, *flags, environment=None):
    """Yields a ready `Server`, with an `openai` client in `.client` and the model's id in `.model`."""
    command = [sys.executable, "-m", "octavo", "serve", str(model), "--host", "127.0.0.1", "--port", "0"]
    process = subprocess.Popen(
        [*command, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment,
    )
    try:
        server = Server(process)
        server.url = server.wait_for_log(r"serving on (\S+)")[1]
        with connect(server.url) as server.client:
            server.model = server.client.models.list().data[0].id
            yield server
    finally:
        process.kill()
        process.wait()


def connect(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE_SECONDS)
