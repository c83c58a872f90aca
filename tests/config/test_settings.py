import shutil

import psutil
import pytest

from octavo import LLM, SamplingParams
from octavo.config.arguments import EngineArgs
from octavo.config.cache_layout import CacheCost, CacheLayout
from octavo.config.cache_size import size_cache
from octavo.errors import ConfigurationError
from tests.support.tiny_models import edit_json

MIB = 1 << 20


def size(**arguments):
    cost = CacheCost(CacheLayout(16, 512), (MIB,))
    return size_cache(EngineArgs("m", **arguments), context_length=4096, cost=cost, spare_memory=1000 * MIB)


def test_the_cache_limit_and_its_precedence(monkeypatch):
    assert size() == (500, 4096)
    assert size(max_num_seqs=2, max_model_len=100) == (14, 100)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.25")
    assert size() == (256, 4096)
    assert size(kv_cache_memory_bytes=300 * MIB) == (300, 4096)
    assert size(kv_cache_memory_bytes=300 * MIB, num_gpu_blocks_override=8) == (8, 128)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "4GB")
    with pytest.raises(ConfigurationError, match="number of GiB"):
        size()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_gpu_blocks_override": 8, "max_model_len": 1024}, "holds 128 tokens.*1,024.*64 blocks"),
        ({"kv_cache_memory_bytes": 5}, "holds 0 tokens"),
        ({"max_model_len": 4097}, "made for 4,096"),
        ({"block_size": 8}, "multiple of 16"),
        ({"dtype": "int8"}, "one of 'auto'"),
        ({"max_num_seqs": 0}, "at least 1"),
        ({"max_num_seqs": True}, "an integer"),
        ({"enforce_eager": "no"}, "True or False"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        size(**arguments)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_cache_memory_is_taken_as_it_is_used(tiny_llama, backend):
    before = psutil.Process().memory_info().rss
    with LLM(tiny_llama, kv_cache_memory_bytes=2000 * MIB, backend=backend) as llm:
        llm.generate("Hello", use_tqdm=False)
        assert psutil.Process().memory_info().rss - before < 200 * MIB


def test_generation_config_gives_end_tokens_and_defaults(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    with LLM(model) as llm:
        tokens = llm.generate("Hello", SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids
    edit_json(model / "generation_config.json", eos_token_id=[2, tokens[5], -1], top_k=1, temperature=0.3)
    with LLM(model) as llm:
        assert llm.get_default_sampling_params().temperature == 0.3
        output = llm.generate("Hello", use_tqdm=False)[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(tokens[5]) + 1], "stop")
