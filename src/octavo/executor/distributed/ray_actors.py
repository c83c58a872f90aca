"""Starts the ranks as Ray actors, in a placement group."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from octavo.common.logs import logger
from octavo.common.version import __version__
from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError, EngineDeadError
from octavo.executor.distributed.cluster import Cluster, RankAssignment
from octavo.executor.distributed.ray_layout import Layout, lay_out

try:
    import ray
except ImportError as error:
    raise ConfigurationError(
        f"The ray executor needs Ray ({error}). Run `pip install ray`, or use --distributed-executor-backend mp."
    ) from error

from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from octavo.executor.distributed.ray_calls import RayCluster, describe_death
from octavo.executor.distributed.ray_connection import connect
from octavo.executor.distributed.ray_rank import PING_GROUP, RankActor

# Time enough for an engine that has just stopped to give its resources back.
_PLACEMENT_SECONDS = 30
# One machine's address, and a secret that no rank needs.
_LOCAL_VARIABLES = ("VLLM_HOST_IP", "VLLM_API_KEY")


def launch_on_ray(arguments: EngineArgs, count: int, on_death: Callable[[str], None]) -> Cluster:
    connect()
    total = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    layout = lay_out(arguments, count, total, list(available_resources_per_node().values()))
    group = ray.util.placement_group(layout.bundles(count), strategy="PACK")
    actors: list[Any] = []

    def release() -> None:
        # A cluster that cannot be reached any more ends the ranks of a lost driver by itself.
        with suppress(Exception):
            if ray.is_initialized():
                for actor in actors:
                    ray.kill(actor)
                ray.util.remove_placement_group(group)

    try:
        placements = _wait_for_placement(group, layout)
        actors.extend(_start_actor(number, layout, group, bundle) for number, (bundle, _) in enumerate(placements))
        nodes = [node for _, node in placements]
        hosts = [f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in nodes]
        names = [f"Rank {number} on {host}" for number, host in enumerate(hosts)]
        _check_versions(actors, names)
        assignments = _assign_ranks(actors, names, [node["NodeID"] for node in nodes], layout, arguments.num_threads)
    except BaseException:
        release()
        raise
    for host in dict.fromkeys(hosts):
        numbers = [str(number) for number in range(count) if hosts[number] == host]
        logger.info("%s %s on %s", "rank" if len(numbers) == 1 else "ranks", ", ".join(numbers), host)
    cluster = RayCluster(list(zip(actors, names, assignments, strict=True)), release, on_death)
    # This runs before Ray's own hook, whose shutdown would look like a death.
    atexit.register(cluster.close)
    return cluster


def _wait_for_placement(group: Any, layout: Layout) -> list[tuple[int, dict[str, Any]]]:
    """Each rank's bundle and node. A node's ranks are neighbours, and those of the driver's node come first."""
    # In short waits, which Ctrl-C can come between.
    if not any(group.wait(1) for _ in range(_PLACEMENT_SECONDS)):
        resource = layout.resource
        needed = sum(bundle[resource] for bundle in group.bundle_specs)
        raise ConfigurationError(
            f"The split needs {needed:g} {resource}s, and after {_PLACEMENT_SECONDS} s the Ray cluster has "
            f"{ray.available_resources().get(resource, 0):g} free. Stop what holds the rest (see `ray status`), "
            "add nodes, or lower the parallel sizes."
        )
    nodes = {node["NodeID"]: node for node in ray.nodes()}
    node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
    own = ray.get_runtime_context().get_node_id()
    bundles = sorted(node_ids, key=lambda bundle: (node_ids[bundle] != own, node_ids[bundle], bundle))
    return [(bundle, nodes[node_ids[bundle]]) for bundle in bundles for _ in range(layout.ranks_per_bundle)]


def _start_actor(number: int, layout: Layout, group: Any, bundle: int) -> Any:
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("VLLM_", "OCTAVO_")) and name not in _LOCAL_VARIABLES
    }
    is_on_gpu = layout.resource == "GPU"
    if not is_on_gpu:
        # A GPU that Ray has not handed to this rank is someone else's.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    folder = None
    with suppress(OSError):
        folder = os.getcwd()
    actor_class: Any = ray.remote(concurrency_groups={PING_GROUP: 1})(RankActor)  # type: ignore[call-overload]
    return actor_class.options(
        num_cpus=0 if is_on_gpu else layout.amount,
        num_gpus=layout.amount if is_on_gpu else 0,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
    ).remote(number, variables, folder)


def _check_versions(actors: Sequence[Any], names: Sequence[str]) -> None:
    for name, version in zip(names, _gather([actor.version.remote() for actor in actors], names), strict=True):
        if version != __version__:
            raise ConfigurationError(
                f"{name} has Octavo {version}, and this process has {__version__}. Install one version on every node."
            )


def _assign_ranks(
    actors: Sequence[Any], names: Sequence[str], node_ids: list[str], layout: Layout, thread_count: int | None
) -> list[RankAssignment]:
    cpu_count = layout.amount if layout.resource == "CPU" else 0
    replies = [
        actor.assign.remote(number - node_ids.index(node_id), node_ids.count(node_id), cpu_count, thread_count)
        for number, (actor, node_id) in enumerate(zip(actors, node_ids, strict=True))
    ]
    return _gather(replies, names)


def _gather(replies: Sequence[Any], names: Sequence[str]) -> list[Any]:
    values = []
    for reply, name in zip(replies, names, strict=True):
        try:
            values.append(ray.get(reply))
        except ray.exceptions.RayError as error:
            raise EngineDeadError(
                f"{describe_death(name, error)}\nEvery node needs Octavo {__version__} in the Python that runs Ray."
            ) from error
    return values
