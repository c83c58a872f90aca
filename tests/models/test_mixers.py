"""The decoder runs mixers that no family has yet. The oracle is Transformers' Qwen3 with the same change made to it."""

from array import array
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo.errors import ConfigurationError
from octavo.executor.batch import pack_batch
from octavo.models.attention import with_attention
from octavo.models.registry import FAMILIES
from octavo.ops.interface import StepLimits
from octavo.scheduler.step import Chunk
from tests.support.logits import load_worker, octavo_logprobs, random_token_ids
from tests.support.tiny_models import save_tiny_model

TOKEN_IDS = random_token_ids(22)
SETTINGS = {"dtype": "float32", "kv_cache_dtype": "float32", "max_model_len": 64, "num_gpu_blocks_override": 8}


@dataclass(frozen=True)
class LookupMixer:
    """Adds to each token the row of the batch that its id names. It has no cache and no rope."""

    kv_cache = kv_source_layer = context_length = None
    states = ()
    position_axes = 1

    def adaptable_shapes(self, hidden_size):
        return {}

    def build(self, context):
        builder, module, width = context.builder, f"{context.path}.self_attn", context.hidden_size
        builder.ignore(f"{module}.")

        class Mixer:
            project = staticmethod(context.output_builder.linear(f"{module}.o_proj", width, width, bias=False))

            def mix(self, x, forward):
                # The test's tokens are all 0 or 1, so that each names a row.
                return builder.ops.add(x, builder.ops.select_rows(x, forward.batch.token_ids))

        return Mixer()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return save_tiny_model(tmp_path_factory.mktemp("mixers"), "qwen3", num_hidden_layers=3, **sizes)


@pytest.fixture
def oracle(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def change_family(monkeypatch, change):
    describe = FAMILIES["qwen3"]
    monkeypatch.setitem(FAMILIES, "qwen3", lambda config: change(describe(config)))


def read_cache(monkeypatch, layer, source, **heads):
    def change(index, own):
        return replace(own, kv_source_layer=source, heads=replace(own.heads, **heads)) if index == layer else own

    def change_spec(spec):
        unused = ("self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.")
        return replace(with_attention(spec, change), names=replace(spec.names, ignored_in_layer=unused))

    change_family(monkeypatch, change_spec)


def assert_matches(logprobs, oracle, token_ids):
    with torch.no_grad():
        expected = oracle(torch.tensor([token_ids])).logits[0].log_softmax(1)
    torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_mixer_that_is_not_attention(model, oracle, monkeypatch, backend, layer):
    def change(index, block):
        return replace(block, mixer=LookupMixer()) if index == layer else block

    change_family(monkeypatch, lambda spec: spec.with_blocks(change))
    token_ids, module = [token_id % 2 for token_id in TOKEN_IDS], oracle.model.layers[layer].self_attn
    module.forward = lambda hidden_states, **_: (module.o_proj(hidden_states + hidden_states[:, token_ids]), None)
    assert_matches(octavo_logprobs(model, token_ids, decoded=0, backend=backend, **SETTINGS), oracle, token_ids)


@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"])
@pytest.mark.slow
def test_a_layer_reads_the_cache_of_another(model, oracle, monkeypatch, backend):
    read_cache(monkeypatch, layer=2, source=0)
    source, reader = (oracle.model.layers[index].self_attn for index in (0, 2))
    outputs = {}
    for name in ("k_norm", "v_proj"):
        getattr(source, name).register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
        getattr(reader, name).register_forward_hook(lambda *_, name=name: outputs[name])
    logprobs = octavo_logprobs(model, TOKEN_IDS, decoded=2, chunk_size=13, backend=backend, **SETTINGS)
    assert_matches(logprobs, oracle, TOKEN_IDS)


def test_a_layer_that_reads_a_cache_takes_no_memory_for_one(model, monkeypatch):
    whole = load_worker(model, **SETTINGS).report.block_bytes
    read_cache(monkeypatch, layer=2, source=0)
    assert 3 * load_worker(model, **SETTINGS).report.block_bytes == 2 * whole


@pytest.mark.parametrize(("source", "heads", "words"), [(2, {}, "not an earlier layer"), (0, {"window": 4}, "window")])
def test_a_cache_that_cannot_be_read_is_refused(model, monkeypatch, source, heads, words):
    read_cache(monkeypatch, 1, source, **heads)
    with pytest.raises(ConfigurationError, match=words):
        load_worker(model, **SETTINGS)


@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"])
@pytest.mark.slow
def test_a_step_gives_hidden_states_beside_logits(model, oracle, backend):
    worker = load_worker(model, backend=backend, **SETTINGS)

    def forward(batch):
        hidden = worker.model.forward(batch)
        return hidden, worker.model.head(hidden)

    program = worker.ops.step_program(forward, 0, StepLimits(1, 1))
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKEN_IDS[:3]]), output_hidden_states=True)
    # On a GPU, the first step records a graph and the others replay it.
    for position in range(3):
        chunk = Chunk(0, position, TOKEN_IDS[position : position + 1], array("i", [0]), True)
        hidden, logits = (worker.ops.to_tensor(value).cpu()[0] for value in program(pack_batch([chunk], [0], 16)))
        torch.testing.assert_close(hidden, expected.hidden_states[-1][0, position], atol=2e-4, rtol=0)
        torch.testing.assert_close(logits, expected.logits[0, position], atol=2e-4, rtol=0)
