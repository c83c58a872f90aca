"""`octavo pull`."""

from __future__ import annotations

import os
from dataclasses import replace

from octavo.cli.command_line import Options, UsageError
from octavo.config.arguments import EngineArgs
from octavo.config.machine import describe_size

SUMMARY = "Download MODEL from the Hugging Face Hub, once its small files show that Octavo can run it."
GROUPS = {"engine": EngineArgs}
COMMON_FLAGS = ("revision", "download_dir", "hf_token", "language_model_only")


def run(options: Options) -> None:
    arguments = options.build(EngineArgs)
    if os.path.exists(os.path.expanduser(arguments.model)):
        raise UsageError(
            f"{arguments.model} is on this machine already. Give a name on the Hub, as OWNER/MODEL:Q4_K_M."
        )

    from octavo.checkpoints.discovery import without_host
    from octavo.executor.footprint import measure_footprint
    from octavo.executor.loading.plan import plan_model

    # Without speculation unless it is asked for, since only a draft model would add files.
    plan = plan_model(arguments if arguments.speculative_config else replace(arguments, speculation=False))
    footprint = measure_footprint(plan)
    # The Hub's client draws a progress bar for each file.
    footprint.download()
    name, size = without_host(arguments.model), describe_size(footprint.weight_bytes)
    print(f"{name} ({size}) is ready. `octavo serve` offers it, and `octavo list` shows whether it fits.")
