"""A web of one loopback server. Every name leads to it, and no look-up leaves the process."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from octavo.multimodal import hosts


def reply(body=b"", status=200, **headers):
    lines = [f"HTTP/1.1 {status} X", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "Connection: close", "", ""]).encode() + body


@contextmanager
def fake_web(monkeypatch, tls=None):
    """`pages` holds, by path, a reply's bytes or a function that writes them.

    The server's address passes for public, except when it was looked up under a name that starts with "inner".
    """
    web = SimpleNamespace(pages={}, lookups=[], requests=[], on_lookup=lambda: None, closing=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.requests.append((self.headers["Host"], self.path))
            page = web.pages[self.path]
            with suppress(OSError):
                page(self.wfile.write) if callable(page) else self.wfile.write(page)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    def getaddrinfo(host, *arguments, **keywords):
        web.lookups.append(host)
        web.on_lookup()
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        web.port = server.server_address[1]
        web.url = lambda path, host="images.test": f"{'https' if tls else 'http'}://{host}:{web.port}{path}"
        monkeypatch.setattr(hosts, "socket", SimpleNamespace(getaddrinfo=getaddrinfo, SOCK_STREAM=socket.SOCK_STREAM))
        monkeypatch.setattr(hosts, "is_public", lambda address: not web.lookups[-1].startswith("inner"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.closing.set()
            server.shutdown()
