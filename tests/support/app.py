"""Serves an engine that the test can reach, under uvicorn on a free loopback port."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from octavo.server.address import listen, reserve
from octavo.server.app import build_app
from octavo.server.options import ServerOptions
from tests.support.server import connect


@contextmanager
def served_in_process(engine, **options):
    app = build_app(engine, ServerOptions(**options))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
    with reserve("127.0.0.1", 0) as reserved:
        url = listen(reserved)
        thread = threading.Thread(target=server.run, args=([reserved],), daemon=True)
        thread.start()
        try:
            with connect(url) as client:
                yield SimpleNamespace(engine=engine, url=url, client=client)
        finally:
            server.should_exit = True
            thread.join()
