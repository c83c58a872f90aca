"""The `Rank` of an engine that `simulated_gpus.simulating` has started."""

from octavo.executor.distributed.rank import Rank
from tests.support.simulated_gpus import simulating_as_the_driver_does

__all__ = ["Rank"]

# For the life of the process.
_simulation = simulating_as_the_driver_does()
_simulation.__enter__()
