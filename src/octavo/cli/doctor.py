"""`octavo doctor`."""

from __future__ import annotations

from dataclasses import replace

from octavo.cli import serve
from octavo.cli.command_line import Options
from octavo.cli.model_settings import ServerModels
from octavo.cli.terminal import printable
from octavo.config.arguments import EngineArgs
from octavo.server.serving.options import ServerOptions

SUMMARY = "Show this machine, the kernels that would be chosen and why, and whether MODEL fits. Loads no weights."
# So that it reads the same command line and config file.
GROUPS = serve.GROUPS
COMMON_FLAGS = ("config", "max_model_len", "quantization", "device", "tensor_parallel_size")


def run(options: Options) -> None:
    has_model = bool(options.values.get("model"))
    arguments = (options if has_model else replace(options, values=options.values | {"model": "-"})).build(EngineArgs)
    options.build(ServerOptions).adapters(arguments)
    for kind in GROUPS.values():
        if kind not in (EngineArgs, ServerOptions):
            options.build(kind)
    if options.models:
        ServerModels.read(options)

    from octavo.cli.diagnosis import diagnose

    # Row by row, so that what is known stands above an error.
    for label, text in diagnose(arguments, has_model=has_model):
        line = printable(" ".join(text.splitlines()))
        print(f"  {label:<18}{line}" if label else f"{line}:", flush=True)
