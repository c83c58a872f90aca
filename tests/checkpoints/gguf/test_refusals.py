import random
from pathlib import Path

import gguf
import numpy as np
import pytest

from octavo import LLM
from octavo.config.arguments import EngineArgs
from octavo.errors import CheckpointError, OctavoError
from octavo.executor.loading.plan import plan_model
from octavo.executor.startup import start_executors
from tests.support.gguf_models import save_gguf, tiny_model, write_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def test_another_type_is_refused_by_name(path):
    blocks = np.zeros((96, 292), np.uint8)
    save_gguf(path, tiny_model(), edit=lambda tensors: tensors.update({"blk.1.ffn_down.weight": (blocks, "Q8_K")}))
    with pytest.raises(CheckpointError, match=r"model\.gguf.*blk\.1\.ffn_down\.weight has the type Q8_K.*Q4_K, Q5_K"):
        plan_model(EngineArgs(path))


def test_another_architecture_is_refused_by_name(path):
    with pytest.raises(CheckpointError, match=r"model\.gguf has the architecture 'mamba'.*llama, qwen2"):
        plan_model(EngineArgs(write_file(path, "mamba", {}, {})))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"llama.expert_count": 8}, r"ffn_gate\.weight is not part of the model"),
        ({"general.type": "adapter"}, "an adapter, and not a model"),
        ({"llama.attention.causal": False}, "causal is False"),
        ({"llama.rope.scaling.attn_factor": 1.5}, r"attn_factor is 1\.5"),
        ({"llama.rope.scaling.type": "spiral"}, "spiral"),
        ({"llama.block_count": None}, r"lacks the key llama\.block_count"),
        ({"llama.block_count": 2**30}, "21 tensors for"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.embedding_length": "96"}, "embedding_length is of the type str"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'.*pass --tokenizer"),
        ({"tokenizer.ggml.pre": None}, "pre is missing.*pass --tokenizer"),
        ({"tokenizer.ggml.token_type": [1]}, "1 entries for 509 tokens"),
        ({"tokenizer.ggml.merges": ["q qqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqqq"]}, "lacks the result of the merge"),
    ],
)
def test_bad_metadata_is_refused_before_the_weights_are_read(path, keys, message):
    save_gguf(path, tiny_model(), keys=keys)
    with pytest.raises(CheckpointError, match=message):
        plan_model(EngineArgs(path))


def corrupt_scale(tensors):
    tensors["blk.0.attn_v.weight"][0][5, :2] = 0xFF


def adding(name, size):
    return lambda tensors: tensors.update({name: (np.ones(size, np.float32), "F32")})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("blk.1.ffn_up.weight"), r"blk\.1\.ffn_up\.weight is missing"),
        (adding("blk.0.ssm_a", 4), r"blk\.0\.ssm_a is not part of the model"),
        (adding("blk.2.attn_norm.weight", 96), r"blk\.2\.attn_norm\.weight is not part of the model"),
        (adding("blk.0.attn_k.weight", (96, 32)), r"blk\.0\.attn_k\.weight has the shape \[96, 32\].*\[32, 96\]"),
        (adding("rope_freqs.weight", 16), r"rope_freqs\.weight has the shape \[16\].*\[8\]"),
        (corrupt_scale, r"blk\.0\.attn_v\.weight has a scale that is not a finite number"),
    ],
)
def test_loading_is_strict(path, edit, message):
    save_gguf(path, tiny_model(), edit=edit)
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{message}"):
        LLM(path)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (-100, r"output\.weight needs 51,918 bytes for \[509, 96\] of Q8_0, but the file has 51,836"),
        (2000, r"its header needs [\d,]+ bytes or more, but the file has 2,000"),
        (1, "but the file has 1"),
    ],
)
def test_a_cut_off_file(path, end, message):
    save_gguf(path, tiny_model())
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(CheckpointError, match=rf"model\.gguf is damaged or cut off: .*{message}"):
        LLM(path)


def test_files_that_are_not_readable_gguf(path):
    path.write_text("<!DOCTYPE html>")
    with pytest.raises(CheckpointError, match="not a GGUF file"):
        LLM(path)
    write_file(path, "llama", {}, {}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(CheckpointError, match="is big-endian"):
        LLM(path)


def test_a_missing_or_renamed_part(path):
    save_gguf(path, tiny_model(), split_max_tensors=12)
    Path(path.parent / "model-00002-of-00002.gguf").unlink()
    with pytest.raises(CheckpointError, match=r"Cannot read .*model-00002-of-00002\.gguf"):
        LLM(path.parent)
    (path.parent / "model-00001-of-00002.gguf").rename(path)
    with pytest.raises(CheckpointError, match="is one of 2 parts"):
        LLM(path)


@pytest.mark.slow
def test_any_damage_to_the_header_loads_or_is_explained(path):
    save_gguf(path, tiny_model(num_hidden_layers=1))
    whole, chance, refused = path.read_bytes(), random.Random(0), 0
    table = whole.index(b"token_embd.weight")
    for _ in range(300):
        damaged = bytearray(whole)
        # The keys, the vocabulary, and the table of tensors.
        position = chance.randrange(*chance.choice([(0, 600), (600, table), (table, table + 700)]))
        damaged[position] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            start_executors(plan_model(EngineArgs(path, backend="reference", num_gpu_blocks_override=4)))
        except OctavoError:
            refused += 1
    assert refused > 200
