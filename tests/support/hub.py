"""A mock of the Hugging Face Hub, on loopback."""

import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

HANG = "hang"
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.commit = folder, "c" * 40
        self.repositories = {"a/b": folder}
        # The files that were sent whole, and the path and user agent of every request.
        self.downloads, self.requests = [], []
        self.honours_ranges = True
        # Requests whose path has a match get HANG, or a status and an error code.
        self.failing, self.failure = None, None
        self.is_stopped = threading.Event()

    def fail(self, failure, code=None, *, on="", method=None, times=math.inf, headers=None):
        self.failing, self.failure = re.compile(on), (failure, code, headers)
        self.failing_method, self.failures_left = method, times

    def stop(self):
        self.is_stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers["User-Agent"]))
        if (
            hub.failing
            and hub.failing.search(path)
            and hub.failing_method in (None, self.command)
            and hub.failures_left
        ):
            hub.failures_left -= 1
            return hub.is_stopped.wait() if hub.failure[0] == HANG else self.refuse(*hub.failure)
        match = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not match or match[1] not in hub.repositories:
            return self.refuse(401)
        if match[2] not in (None, "main", hub.commit):
            return self.refuse(404, "RevisionNotFound")
        folder = Path(hub.repositories[match[1]])
        if match.re is _API:
            names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
            info = {"id": match[1], "sha": hub.commit, "siblings": [{"rfilename": name} for name in names]}
            return self.reply(200, json.dumps(info).encode())
        if not (folder / match[3]).is_file():
            return self.refuse(404, "EntryNotFound")
        content = (folder / match[3]).read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.command == "GET" and not span:
            hub.downloads.append(match[3])
        if span and hub.honours_ranges:
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1])
        return self.reply(200, content)

    do_HEAD = do_GET

    def refuse(self, status, code=None, headers=None):
        self.reply(status, b"<html>", {"X-Error-Code": code} if code else headers)

    def reply(self, status, body, headers=None):
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        headers = {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": self.server.commit, **(headers or {})}
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub(folder, monkeypatch):
    """Serves `folder / "hub"` as a/b, to this process and its children, whose cache is `folder / "cache"`."""
    (folder / "hub").mkdir()
    hub = Hub(folder / "hub")
    hub.cache = folder / "cache"
    hub.arguments = {"download_dir": hub.cache, "hf_token": False}
    # The library has read its variables already.
    settings = {
        "ENDPOINT": hub.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(hub.cache),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    variables = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": str(hub.cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()
