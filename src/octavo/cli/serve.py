"""`octavo serve`."""

from __future__ import annotations

import argparse
import os

from octavo.cli.engine_flags import add_engine_flags, engine_keywords
from octavo.config.arguments import EngineArgs
from octavo.server.address import reserve

SUMMARY = "Serve a model through OpenAI's HTTP API."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default=os.environ.get("OCTAVO_HOST") or "127.0.0.1",
        help="The address to listen on; 0.0.0.0 admits other machines. Default: OCTAVO_HOST, or 127.0.0.1.",
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port. Default: 8000.")
    parser.add_argument(
        "--served-model-name",
        nargs="+",
        metavar="NAME",
        help="The model's names in the API. Replies carry the first. Default: MODEL.",
    )
    add_engine_flags(parser)


def run(options: argparse.Namespace) -> None:
    arguments = EngineArgs(**engine_keywords(options))
    with reserve(options.host, options.port) as reserved:
        from octavo.async_llm import AsyncLLM
        from octavo.server.run import run_server

        engine = AsyncLLM.from_engine_args(arguments, chat_template=options.chat_template)
        try:
            run_server(engine, options.served_model_name or [arguments.model], reserved)
        finally:
            engine.shutdown()
