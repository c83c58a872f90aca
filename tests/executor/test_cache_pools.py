"""How the cache's memory is divided for models of the published sizes. No weights are needed."""

import json

import pytest

from octavo.cli.diagnosis import diagnose
from octavo.config.arguments import EngineArgs
from octavo.config.cache_size import count_blocks, size_cache
from octavo.config.rank import parallel_ranks
from octavo.errors import ConfigurationError
from octavo.executor.loading.plan import plan_model
from octavo.ops.reference.attention import block_bytes
from tests.support import machines

MIB, GIB = 1 << 20, 1 << 30
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
}
# 48 layers, each with 48 heads of 128 x 128 and three earlier inputs of its convolution, in float32.
STATE_BYTES = 48 * 4 * (48 * 128 * 128 + 3 * (2 * 16 + 48) * 128)


def save(folder, settings):
    from transformers import AutoConfig

    repeats = settings["num_hidden_layers"] // len(settings["layer_types"])
    settings = settings | {"layer_types": settings["layer_types"] * repeats, "max_position_embeddings": 262_144}
    config = json.loads(AutoConfig.for_model(**settings, head_dim=256, dtype="bfloat16").to_json_string())
    return machines.save_headers(folder, config, 1000)


def size(model, memory, rank=None, **arguments):
    """The cost and the block count, in a 16-bit cache."""
    plan = plan_model(
        EngineArgs(model, device="cpu", kv_cache_memory_bytes=memory, speculation=False, **arguments), rank
    )
    cost = plan.measure_cache(lambda spec, cache: block_bytes(spec, cache, is_on_gpu=True))
    return cost, count_blocks(plan.arguments, plan.context_length, cost, 0)


def test_states_and_blocks_get_about_half_each(tmp_path):
    cost, blocks = size(save(tmp_path, QWEN3_5_27B), 16 * GIB)
    assert (cost.state_bytes, cost.block_bytes) == (STATE_BYTES, (16 * 64 * 1024,))
    assert 16 * GIB - STATE_BYTES < cost.measure(blocks) <= 16 * GIB
    assert cost.measure_pools(blocks) == pytest.approx([8 * GIB] * 2, rel=0.06)


def test_a_length_that_is_asked_for_comes_first_and_a_short_one_leaves_more_states(tmp_path):
    model = save(tmp_path, QWEN3_5_27B)
    cost, blocks = size(model, 16 * GIB, max_model_len=240_000)
    assert blocks * 16 >= 240_000 and cost.layout.count_slots(blocks) < 10
    cost, blocks = size(model, 16 * GIB, max_model_len=2048)
    assert cost.layout.count_slots(blocks) > 80


def test_the_ranks_of_a_split_agree_on_the_pools_and_divide_their_memory(tmp_path):
    model = save(tmp_path, QWEN3_5_27B)
    whole, blocks = size(model, 16 * GIB)
    costs = [size(model, 16 * GIB, rank)[0] for rank in parallel_ranks(2, 3)]
    assert {cost.layout for cost in costs} == {whole.layout}
    assert sum(cost.measure(blocks) for cost in costs) == whole.measure(blocks)


def test_windows_of_another_shape_waste_nothing(tmp_path):
    cost, blocks = size(save(tmp_path, GEMMA4_31B), 16 * GIB)
    assert cost.block_bytes == (16 * 4 * 10 * 4 * 512, 16 * 4 * 50 * 16 * 256)
    assert cost.measure_pools(blocks) == pytest.approx([8 * GIB, 8 * GIB, 0], rel=0.1)


def test_large_steps_do_not_give_the_windows_all_of_a_small_cache(tmp_path):
    _, blocks = size(save(tmp_path, GEMMA4_31B), 3 * GIB, max_num_batched_tokens=4096)
    assert blocks * 16 > 11_000


@pytest.mark.parametrize("settings", [QWEN3_5_27B, GEMMA4_31B], ids=["states", "windows"])
def test_the_warning_of_a_short_context_names_a_length_that_fits(tmp_path, settings, caplog):
    model = save(tmp_path, settings)
    cost, blocks = size(model, 4 * GIB)
    size_cache(EngineArgs(model, kv_cache_memory_bytes=4 * GIB), 262_144, cost, 0)
    longest = int(caplog.text.split("--max-model-len can be about ")[1])
    assert size(model, 4 * GIB, max_model_len=longest)[1] * 16 >= longest > 1.8 * blocks * 16


def test_the_doctor_counts_states_and_windows_and_refuses_too_little_memory(tmp_path_factory):
    def rows(settings, memory):
        model = save(tmp_path_factory.mktemp("model"), settings)
        return dict(
            diagnose(EngineArgs(model, device="cpu", speculation=False, kv_cache_memory_bytes=memory), has_model=True)
        )

    assert rows(QWEN3_5_27B, GIB)["of it, states"] == "5 in 748.1 MiB, for up to 4 sequences at once"
    assert rows(GEMMA4_31B, 1400 * MIB)["of it, windows"].startswith("1,")
    with pytest.raises(ConfigurationError, match=r"states need 748\.1 MiB .*--kv-cache-memory-bytes"):
        rows(QWEN3_5_27B, 700 * MIB)
