"""`octavo serve`."""

from __future__ import annotations

from octavo.cli.command_line import Options
from octavo.cli.loading import running_engine
from octavo.config.arguments import EngineArgs
from octavo.logs import logger
from octavo.server.address import reserve, reserve_path
from octavo.server.listen_options import ListenOptions
from octavo.server.options import ServerOptions

SUMMARY = "Serve a model through OpenAI's HTTP API."
GROUPS = {"HTTP": ListenOptions, "replies": ServerOptions, "engine": EngineArgs}


def run(options: Options) -> None:
    arguments = options.build(EngineArgs)
    serving = options.build(ServerOptions)
    listening = options.build(ListenOptions)
    tls = listening.load_tls()
    if listening.uds and options.values.keys() & {"host", "port"}:
        logger.info("--host and --port have no effect beside --uds")
    address = reserve_path(listening.uds) if listening.uds else reserve(listening.host, listening.port)
    with address as reserved, running_engine(arguments, serving) as engine:
        from octavo.server.run import run_server

        run_server(engine, serving, listening, reserved, tls)
