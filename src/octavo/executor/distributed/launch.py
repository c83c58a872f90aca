"""Starts the ranks' processes with the chosen back end. Ray is imported only if it is chosen."""

from __future__ import annotations

from collections.abc import Callable

from octavo.config.arguments import EngineArgs
from octavo.executor.distributed.cluster import Cluster


def launch(arguments: EngineArgs, count: int, on_death: Callable[[str], None]) -> Cluster:
    """`on_death` is told which rank died first, where and why. It is called once at most, and never for `close`."""
    if arguments.distributed_executor_backend == "ray":
        from octavo.executor.distributed.ray_actors import launch_on_ray

        return launch_on_ray(arguments, count, on_death)
    from octavo.executor.distributed.processes import launch_processes

    return launch_processes(arguments, count, on_death)
