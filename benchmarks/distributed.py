"""Two ranks against one process on the same cores, and the fraction of the weights that each rank holds.

python -m benchmarks.distributed speed|memory [MODEL]
"""

import sys
import tempfile
from functools import partial

import psutil

from benchmarks.batch_load import compare
from benchmarks.loads import CLIENTS
from octavo import LLM
from tests.support.tiny_models import save_tiny_model

SPLITS = {
    "two tensor ranks": {"tensor_parallel_size": 2},
    "two stages": {"pipeline_parallel_size": 2},
    "two replicas": {"data_parallel_size": 2},
}


def speed(model: str) -> None:
    engines = {"one process": LLM(model, speculation=False, max_num_seqs=CLIENTS)}
    for name, split in SPLITS.items():
        engines[name] = LLM(
            model, speculation=False, max_num_seqs=CLIENTS // split.get("data_parallel_size", 1), **split
        )
    compare({name: partial(llm.generate, use_tqdm=False) for name, llm in engines.items()})


def rank_bytes(model: str, **split: object) -> list[int]:
    with LLM(model, distributed_executor_backend="mp", **split) as llm:
        llm.generate("Hello", use_tqdm=False)
        return [rank.memory_info().rss for rank in psutil.Process().children()]


def memory(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        [baseline] = rank_bytes(save_tiny_model(folder))
    [whole] = rank_bytes(model)
    print(f"one rank holds {(whole - baseline) / 1e6:.0f} MB more than with a tiny model")
    for name, split in list(SPLITS.items())[:2]:
        print(name, *(f"{(own - baseline) / (whole - baseline):.1%}" for own in rank_bytes(model, **split)))


if __name__ == "__main__":
    {"speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"])
