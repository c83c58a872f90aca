"""Serves an engine that the test can reach, as `octavo serve` does, on a free loopback port."""

import asyncio
import dataclasses
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from octavo.cli.batch_routes import BatchRoutes
from octavo.errors import EngineDeadError
from octavo.server.admission.limits import Limits
from octavo.server.http.address import reserve
from octavo.server.listen_options import ListenOptions
from octavo.server.models.entry import ModelEntry
from octavo.server.models.registry import ModelRegistry
from octavo.server.run import HttpServer
from octavo.server.serving.options import ServerOptions
from octavo.server.serving.response_store import StoreOptions
from octavo.server.serving.served_model import ServedModel
from tests.support.server import connect


def _take(kind, options):
    return kind(**{field.name: options.pop(field.name) for field in dataclasses.fields(kind) if field.name in options})


def registry_of(engine, *other_models, **options):
    return ModelRegistry(map(ModelEntry.permanent, [ServedModel(engine, ServerOptions(**options)), *other_models]))


def answer_without_http(engine, url, body):
    """As `run-batch` does."""
    return asyncio.run(BatchRoutes(registry_of(engine)).answer(url, body))


@contextmanager
def served_in_process(engine, *other_models, **options):
    """Takes the flags of `octavo serve` but the engine's. The engine outlives the server."""
    listening, limits, storing = (_take(kind, options) for kind in (ListenOptions, Limits, StoreOptions))
    with serving(registry_of(engine, *other_models, **options), listening, limits, storing) as served:
        served.engine = engine
        yield served


@contextmanager
def serving(registry, listening=None, limits=None, storing=None):
    listening = listening or ListenOptions()
    with reserve("127.0.0.1", 0) as reserved:
        server = HttpServer(registry, listening, reserved, listening.load_tls(), limits, storing)
        url = server.start()
        try:
            with connect(url) as client:
                yield SimpleNamespace(url=url, client=client, server=server)
        finally:
            server.stop(5)
            with suppress(EngineDeadError):
                server.wait()
