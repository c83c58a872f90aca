"""Every family and form, cut among ranks that are threads. Real processes are too slow to start for this breadth."""

import json
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from octavo.config.arguments import EngineArgs
from octavo.config.rank import ParallelRank
from octavo.errors import ConfigurationError
from octavo.executor.batch import pack_batch
from octavo.executor.encodings import EncodingCache
from octavo.executor.loading.plan import plan_model
from octavo.executor.worker import Worker
from octavo.models.decoder import Block
from octavo.models.shards import cut, shard_heads, shard_layers
from octavo.ops.interface import AttentionSpec, StepLimits
from octavo.scheduler.step import Chunk, StateSlots
from tests.models.test_families import CASES, save
from tests.support.gguf_models import save_gguf, tiny_model
from tests.support.logits import load_worker, random_token_ids
from tests.support.quantized_models import SCHEMES, save_quantized
from tests.support.tiny_models import FAMILY_SETTINGS, SIZES, cycle_value_heads, save_tiny_model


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


def block_table(layout, rows):
    """Each row has a block of its own in each cache group."""
    return array(
        "i", [row * len(own) + index for row in rows for own in layout.pool_groups for index in range(len(own))]
    )


def run_prompt(worker, forward, *inputs, rows=range(50)):
    ops, layout, group_count = worker.ops, worker.plan.cache_layout, worker.plan.group_count
    program = ops.step_program(forward, len(inputs), StepLimits(1, 4, group_count))
    chunk = Chunk(0, 0, random_token_ids(50), block_table(layout, range(4)), True, layout.states and StateSlots(-1, 0))
    return ops.to_tensor(program(pack_batch([chunk], rows, 16, group_count), *map(ops.from_tensor, inputs)))


def logits(worker, rows=range(50)):
    return run_prompt(worker, lambda batch: worker.model.head(worker.model.forward(batch)), rows=rows)


def assert_split_changes_nothing(model, size, run=logits, backend="reference", **arguments):
    whole, split = (on_ranks(count, model, run, backend=backend, **arguments) for count in (1, size))
    assert whole.std(1).min() > 0.3
    torch.testing.assert_close(split, whole, atol=2e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_families(tmp_path, case, size):
    count = min(size, CASES[case][1].get("linear_num_key_heads", size))
    assert_split_changes_nothing(save(tmp_path, case), count, backend="cpu" if size == 2 else "reference")


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "lfm2", "lfm3", "gemma4_unified_text", "gpt_oss", "glm4_moe"])
@pytest.mark.slow
def test_a_stage_for_each_layer(tmp_path, case):
    model, count = save(tmp_path, case), CASES[case][1].get("num_hidden_layers", 2)
    arguments, hidden = EngineArgs(model, max_model_len=64, num_threads=1), ()
    for stage in range(count):
        worker = Worker(plan_model(arguments, ParallelRank(stage=stage, stage_count=count)), link=Mock())
        worker.allocate(worker.measure().block_count)

        def forward(batch, *x, stage=worker.model):
            return stage.transform(*(x or [stage.embed(batch)]), batch)

        hidden = (run_prompt(worker, forward, *hidden),)
    whole = load_worker(model, max_model_len=64, num_threads=1)
    assert torch.equal(hidden[0], run_prompt(whole, whole.model.forward))


@pytest.mark.parametrize(
    ("changes", "split", "words"),
    [
        ({"model_type": "gemma4_text"}, {"pipeline_parallel_size": 2}, "per-layer embeddings"),
        (
            {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
            {"pipeline_parallel_size": 2},
            "Layer 2 reads the KV cache of layer 0",
        ),
        ({"model_type": "qwen3_5_text"}, {"tensor_parallel_size": 4}, "3 key heads, too few for 4 ranks"),
    ],
)
def test_a_split_that_cannot_work_is_refused_before_the_weights_are_opened(tmp_path, changes, split, words):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | FAMILY_SETTINGS[changes["model_type"]] | changes))
    (tmp_path / "model.safetensors").write_text("damaged")
    with pytest.raises(ConfigurationError, match=words):
        plan_model(EngineArgs(str(tmp_path), skip_tokenizer_init=True, **split))


def test_value_heads_in_the_order_of_gguf(tmp_path):
    model = save(tmp_path, "qwen3_5_text")
    expected = on_ranks(1, model, logits)
    cycle_value_heads(model)
    torch.testing.assert_close(on_ranks(2, model, logits), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_only_the_output_rows_pass_the_layers_that_write_no_cache(tmp_path, backend, monkeypatch):
    worker = load_worker(save(tmp_path, "gemma4_text"), backend=backend, enforce_eager=True, max_model_len=64)
    expected, heights, feed_forward = logits(worker), [], Block.feed_forward

    def counting(block, mixed, *others):
        heights.append(len(worker.ops.to_tensor(mixed)))
        return feed_forward(block, mixed, *others)

    monkeypatch.setattr(Block, "feed_forward", counting)
    # On cpu, a row's result does not depend on the others.
    torch.testing.assert_close(logits(worker, [7, 49]), expected[[7, 49]], atol=2e-5 * (backend != "cpu"), rtol=0)
    assert heights == [50, 2, 2, 2]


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


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_towers(tiny_vision_model, kind):
    def encode(worker):
        image = worker.model.tower.blank_image(36)
        image.patches[:] = torch.randn(image.patches.shape, generator=torch.Generator().manual_seed(0))
        cache = EncodingCache(worker.model.tower, 0, 1, is_alone=False)
        cache.finish(encoding := cache.find(image, 0))
        return encoding.values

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
