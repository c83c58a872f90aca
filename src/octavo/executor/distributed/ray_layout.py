"""What to ask of a Ray cluster for a split. It is arithmetic, and needs no Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from octavo.config.arguments import EngineArgs
from octavo.errors import ConfigurationError

# Ray's resources on each node, such as {"CPU": 64.0, "GPU": 8.0}.
Nodes = Sequence[Mapping[str, float]]


@dataclass(frozen=True)
class Layout:
    # "GPU" or "CPU", and how many of them a rank holds.
    resource: str
    amount: int
    # Ray keeps a bundle on one node.
    ranks_per_bundle: int

    def bundles(self, rank_count: int) -> list[dict[str, float]]:
        return [{self.resource: self.amount * self.ranks_per_bundle}] * (rank_count // self.ranks_per_bundle)


def lay_out(arguments: EngineArgs, count: int, total: Nodes, free: Nodes) -> Layout:
    """Fits the ranks into what is free, or else into what others may yet give up."""
    resource = _choose_resource(arguments, total)
    for nodes in (free, total):
        sizes = [int(node.get(resource, 0)) for node in nodes]
        # With no --num-threads, CPU ranks get equal numbers of CPUs, as many as will fit.
        fixed = 1 if resource == "GPU" else arguments.num_threads
        amounts = [fixed] if fixed else range(max(sizes, default=0), 0, -1)
        for together in (arguments.tensor_parallel_size, 1):
            for amount in amounts:
                if sum(size // (amount * together) for size in sizes) * together >= count:
                    return Layout(resource, amount, together)
    each = f"{fixed} {resource}s" if fixed and fixed > 1 else f"a {resource}"
    raise ConfigurationError(
        f"The split needs {count} ranks with {each} each, and the {resource}s of the Ray cluster's nodes number "
        f"{', '.join(map(str, sizes))}. Add nodes with `ray start --address`, or lower the parallel sizes"
        + (" or --num-threads." if fixed and fixed > 1 else ".")
    )


def _choose_resource(arguments: EngineArgs, nodes: Nodes) -> str:
    if ":" in arguments.device:
        raise ConfigurationError(
            f"Ray hands out the GPUs, so the device cannot be {arguments.device}. Pass --device cuda, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES where Ray starts."
        )
    if arguments.device == "cpu" or arguments.backend in ("cpu", "reference"):
        return "CPU"
    if any(node.get("GPU", 0) >= 1 for node in nodes):
        return "GPU"
    if "cuda" in (arguments.device, arguments.backend):
        flag = "--device" if arguments.device == "cuda" else "--backend"
        raise ConfigurationError(f"The Ray cluster has no GPUs. Add nodes that have, or drop {flag} to run on CPUs.")
    return "CPU"
