"""A web of one loopback server. No name is looked up, and every connection goes to that server."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from octavo.multimodal import fetching

# Only the fake resolver's answer. Nothing connects to it.
PUBLIC = "93.184.216.34"


def reply(body=b"", status=200, **headers):
    lines = [f"HTTP/1.1 {status} X", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "Connection: close", "", ""]).encode() + body


@contextmanager
def fake_web(monkeypatch, tls=None):
    """`pages` holds, by path, a reply's bytes or a function that writes them."""
    web = SimpleNamespace(pages={}, hosts={}, lookups=[], connections=[], requests=[], closing=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.requests.append((self.headers["Host"], self.path))
            page = web.pages[self.path]
            with suppress(OSError):
                page(self.wfile.write) if callable(page) else self.wfile.write(page)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    def resolve(host, port):
        web.lookups.append(host)
        found = web.hosts.get(host, [PUBLIC])
        return found() if callable(found) else found

    def connect(address, port, timeout):
        web.connections.append((address, port))
        stream = socket.socket()
        stream.connect(server.server_address)
        return stream

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        monkeypatch.setattr(fetching, "resolve", resolve)
        monkeypatch.setattr(fetching, "connect", connect)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.closing.set()
            server.shutdown()
