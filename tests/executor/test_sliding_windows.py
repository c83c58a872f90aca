"""Models with sliding windows, whose cache groups free the blocks that a sequence has left behind."""

import psutil
import pytest
import torch

from octavo import LLM, SamplingParams
from octavo.cli.diagnosis import diagnose
from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheLayout, FullAttention, SlidingWindow
from octavo.executor.loading.layer_groups import find_owners, group_layers
from octavo.ops.interface import AttentionSpec
from octavo.scheduler.cache.block_pool import BlockPool
from tests.support.logits import random_token_ids, transformers_logprobs
from tests.support.tiny_models import save_tiny_model

FULL, WINDOWED = AttentionSpec(4, 2, 32, 0.1), AttentionSpec(4, 2, 32, 0.1, window=512)
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=1)
SYSTEM = random_token_ids(70)
PROMPTS = [SYSTEM + random_token_ids(length, seed=length) for length in (230, 3, 90, 41)]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    layer_types = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    settings = {"head_dim": 16, "sliding_window": 20, "num_hidden_layers": 6, "layer_types": layer_types}
    return save_tiny_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", **settings)


def generate(llm, prompts, params=GREEDY):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    return results


def answers(llm):
    return [result.outputs for result in generate(llm, PROMPTS)]


def gemma3_layers(count):
    return [FULL if index % 6 == 5 else WINDOWED for index in range(count)]


def group(layers, max_model_len=32768, stages=None):
    return group_layers(layers, stages or [slice(None)], CacheLayout(16, 512), max_model_len)


@pytest.mark.parametrize(("layer_count", "group_count", "size"), [(18, 6, 3), (26, 7, 4), (34, 7, 5), (62, 6, 11)])
def test_layers_that_share_memory_are_in_different_groups(layer_count, group_count, size):
    layers = gemma3_layers(layer_count)
    grouping = group(layers)
    owners = find_owners(layers, grouping.of_layer)
    assert grouping.groups == (FullAttention(), *[SlidingWindow(512)] * (group_count - 1))
    assert [index == 0 for index in grouping.of_layer] == [layer is FULL for layer in layers]
    assert (len(set(owners)), len(set(zip(owners, grouping.of_layer, strict=True)))) == (size, layer_count)


def test_layers_of_different_shapes_share_no_memory():
    assert find_owners([FULL, AttentionSpec(4, 2, 64, 0.1), WINDOWED], [0, 1, 1]) == [0, 1, 0]


def test_layers_stay_in_one_group_where_groups_would_take_more_memory():
    assert len(group(gemma3_layers(26), max_model_len=1024).groups) == 1
    halves = [WINDOWED] * 4 + [FULL] * 4
    assert len(group(halves).groups) == 2
    assert len(group(halves, stages=[slice(0, 4), slice(4, 8)]).groups) == 1


@pytest.fixture(scope="module")
def ungrouped_answers(gemma):
    """With a draft model, every layer keeps every block."""
    with LLM(gemma, backend="cpu", speculative_config={"model": gemma}) as llm:
        return answers(llm)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"enable_prefix_caching": False, "enforce_eager": True, "speculation": False},
        {"pipeline_parallel_size": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_cache_too_small_to_hold_a_sequence_in_full_gives_the_same_bits(gemma, ungrouped_answers, arguments):
    # The longest sequence has 21 blocks of tokens.
    small = {"num_gpu_blocks_override": 11, "max_num_batched_tokens": 32, "max_model_len": 330}
    with LLM(gemma, backend="cpu", **small, **arguments) as llm:
        assert answers(llm) == answers(llm) == ungrouped_answers


@pytest.mark.parametrize("arguments", [{"backend": "reference"}, {"model_impl": "transformers"}], ids=str)
@pytest.mark.slow
def test_the_reference_and_the_fallback_match_transformers_in_such_a_cache(gemma, arguments):
    with LLM(gemma, num_gpu_blocks_override=11, max_num_batched_tokens=32, max_model_len=330, **arguments) as llm:
        results = generate(llm, PROMPTS[:2], SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0))
    for prompt, result in zip(PROMPTS, results, strict=False):
        [output] = result.outputs
        best = transformers_logprobs(gemma, prompt + list(output.token_ids))[-5:-1].max(1)
        assert list(output.token_ids) == best.indices.tolist()
        assert output.cumulative_logprob == pytest.approx(float(best.values.sum()), abs=2e-4)


def test_prefix_hits_for_a_repeat_a_next_turn_and_a_shared_system_message(gemma):
    with LLM(gemma, max_num_batched_tokens=128) as llm:
        together = generate(llm, PROMPTS[:2])
        next_turn = [*PROMPTS[0], *together[0].outputs[0].token_ids, 5, 6]
        later = [generate(llm, [prompt])[0] for prompt in (PROMPTS[0], next_turn, PROMPTS[2])]
    assert [result.num_cached_tokens for result in together + later] == [0, 64, 288, 320, 64]


def test_a_long_prompt_is_read_in_memory_that_does_not_grow(tmp_path, monkeypatch):
    # Keeping every token would take 74 MB.
    model = save_tiny_model(tmp_path, "mistral", sliding_window=64, head_dim=64, max_position_embeddings=40_000)
    prompt, params = random_token_ids(36_000), SamplingParams(temperature=0, max_tokens=1, ignore_eos=True, logprobs=0)
    used, allocate = set(), BlockPool.allocate
    monkeypatch.setattr(BlockPool, "allocate", lambda *arguments: used.update(ids := allocate(*arguments)) or ids)
    with LLM(model, enable_prefix_caching=False) as llm:
        generate(llm, [prompt[:2000]], params)
        before = psutil.Process().memory_info().rss
        [result] = generate(llm, [prompt], params)
        assert psutil.Process().memory_info().rss - before < 20 << 20
    # A window of 64 and a step of 512.
    assert len(used) == 36
    with LLM(model, num_gpu_blocks_override=37, max_model_len=40_000) as llm:
        assert generate(llm, [prompt], params)[0].outputs == result.outputs
    # Two layers see 127 tokens back, and rope depends only on distances, apart from its rounding.
    expected = transformers_logprobs(model, prompt[-128:])[-1]
    assert result.outputs[0].token_ids[0] == torch.argmax(expected)

    def fits(blocks):
        return dict(diagnose(EngineArgs(model, num_gpu_blocks_override=blocks), has_model=True))["fits"]

    assert fits(37) == "yes, with sequences of up to 40,000 tokens"
    assert fits(36) == "yes, with sequences of up to 576 tokens; the model could take 40,000"


def test_a_shared_prefix_outlasts_the_rest_of_its_sequence(gemma):
    """Each round evicts most of the cache, so the order of eviction decides what is found."""
    system, found = random_token_ids(96), []
    with LLM(gemma, num_gpu_blocks_override=60, max_model_len=1500) as llm:
        for seed in range(1, 4):
            [result] = generate(llm, [system + random_token_ids(500, seed=seed)])
            found.append(result.num_cached_tokens)
            generate(llm, [random_token_ids(600, seed=seed + 10)])
    assert found == [0, 96, 96]
