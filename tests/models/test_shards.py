"""Every family and form, cut among ranks that are threads. Real processes are too slow to start for this breadth."""

import threading
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from octavo.config.arguments import EngineArgs
from octavo.config.rank import ParallelRank
from octavo.errors import ConfigurationError
from octavo.executor.batch import pack_batch
from octavo.executor.loading.plan import plan_model
from octavo.executor.worker import Worker
from octavo.models.shards import cut, shard_heads, shard_layers
from octavo.ops.interface import AttentionSpec, StepLimits
from octavo.scheduler.step import Chunk
from tests.models.test_families import CASES, save
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.logits import random_token_ids
from tests.support.quantized_models import SCHEMES, save_quantized
from tests.support.tiny_models import save_tiny_model


class ThreadGroup:
    shared_memory = None

    def __init__(self, rank, tables, barrier):
        self.rank, self.size, self._tables, self._barrier = rank, len(tables), tables, barrier

    def sum(self, table):
        return sum(self._gather(table))

    def join_columns(self, table, widths):
        return torch.cat(self._gather(table), dim=1)

    def _gather(self, table):
        self._tables[self.rank] = table.clone()
        self._barrier.wait()
        tables = list(self._tables)
        self._barrier.wait()
        return tables


def on_ranks(size, model, run, **arguments):
    """What `run(worker)` gives on the last rank."""
    arguments = EngineArgs(str(model), kv_cache_dtype="float32", num_gpu_blocks_override=4, **arguments)
    tables, barrier = [None] * size, threading.Barrier(size, timeout=120)

    def rank_main(rank):
        try:
            group = ThreadGroup(rank, tables, barrier) if size > 1 else None
            worker = Worker(plan_model(arguments, ParallelRank(rank, size)), group)
            worker.allocate(4)
            return run(worker)
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(rank_main, range(size)))[-1]


def logits(worker):
    model, ops, group_count = worker.model, worker.ops, worker.plan.group_count
    program = ops.step_program(lambda batch: model.head(model.forward(batch)), 0, StepLimits(1, 4, group_count))
    chunk = Chunk(0, 0, random_token_ids(50), array("i", range(4 * group_count)), True)
    return ops.to_tensor(program(pack_batch([chunk], range(50), 16, group_count)))


def assert_split_changes_nothing(model, size, run=logits, backend="reference", **arguments):
    whole, split = (on_ranks(count, model, run, backend=backend, **arguments) for count in (1, size))
    assert whole.std(1).min() > 0.3
    torch.testing.assert_close(split, whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_families(tmp_path, case, size):
    assert_split_changes_nothing(save(tmp_path, case), size, backend="cpu" if size == 2 else "reference")


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8, "num_hidden_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("floats"), "qwen2", **sizes)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow
def test_quantised_forms_with_fewer_kv_heads_than_ranks(floats, tmp_path, scheme):
    save_quantized(floats, tmp_path, scheme, dequantized=False)
    assert_split_changes_nothing(tmp_path, 3)


@pytest.mark.parametrize("quantization", ["bitsandbytes", "fp8", "int8", "int4"])
def test_quantising_while_loading(floats, quantization):
    assert_split_changes_nothing(floats, 3, quantization=quantization)


def test_gguf(tmp_path):
    save_gguf(tmp_path / "model.gguf", tiny_model(), "Q4_0")
    assert_split_changes_nothing(tmp_path / "model.gguf", 3)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "idefics3"])
def test_towers(tiny_vision_model, kind):
    def encode(worker):
        image = worker.model.tower.blank_image(36)
        image.patches[:] = torch.randn(image.patches.shape, generator=torch.Generator().manual_seed(0))
        return worker.model.tower.encode(image, 0)

    assert_split_changes_nothing(tiny_vision_model(kind), 2, encode, backend="cpu")


def test_cuts_keep_groups_whole():
    assert cut(29568, 2, 128) == [slice(0, 116 * 128), slice(116 * 128, 29568)]
    assert cut(3420, 2, 32) == [slice(0, 1728), slice(1728, 3420)]
    assert cut(128, 4, 128) == [slice(start, start + 32) for start in range(0, 128, 32)]


def test_heads_that_do_not_divide():
    def counts(query_heads, kv_heads, size):
        shards = [
            shard_heads(AttentionSpec(query_heads, kv_heads, 64, 1), ParallelRank(rank, size)) for rank in range(size)
        ]
        return [(shard.spec.query_heads, shard.spec.kv_heads, shard.keys.start // 64) for shard in shards]

    assert counts(9, 3, 2) == [(6, 2, 0), (3, 1, 2)]
    assert counts(9, 3, 4) == [(2, 1, 0), (1, 1, 0), (3, 1, 1), (3, 1, 2)]


def test_a_partition_of_the_layers(monkeypatch):
    assert shard_layers(7, ParallelRank(stage=1, stage_count=2)) == slice(4, 7)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "5, 2")
    assert shard_layers(7, ParallelRank(stage=1, stage_count=2)) == slice(5, 7)
    with pytest.raises(ConfigurationError, match="add up to the model's 8 layers"):
        shard_layers(8, ParallelRank(stage_count=2))
