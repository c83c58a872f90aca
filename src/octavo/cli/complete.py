"""`octavo complete`."""

from __future__ import annotations

from dataclasses import dataclass

from octavo.cli.client import Client, ClientOptions
from octavo.cli.command_line import Options
from octavo.cli.terminal import converse, show
from octavo.config.arguments import option


@dataclass
class _CompleteOptions:
    quick: str | None = option(None, "Complete this one prompt, and leave.", aliases=("-q",))
    max_tokens: int | None = option(None, "The longest completion. Default: the server's.")


SUMMARY = "Complete text with a running server."
GROUPS = {"completion": _CompleteOptions, "server": ClientOptions}


def run(options: Options) -> None:
    own = options.build(_CompleteOptions)
    client = Client(options.build(ClientOptions))
    limit = {} if own.max_tokens is None else {"max_tokens": own.max_tokens}
    converse(lambda prompt: show(client.stream("/completions", {"prompt": prompt, **limit})), own.quick)
