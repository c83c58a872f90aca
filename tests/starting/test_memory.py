import errno
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, EngineArgs
from octavo.checkpoints import tensor_files
from octavo.config import machine
from octavo.config.rank import ParallelRank
from octavo.executor.distributed.cluster import RankAssignment
from octavo.executor.distributed.rank import Rank
from octavo.executor.loading import plan as planning
from octavo.executor.loading.plan import plan_model
from tests.support import machines
from tests.support.checkpoint_files import edit_tensors
from tests.support.peft_adapters import save_adapter
from tests.support.server import PATIENCE_SECONDS
from tests.support.tiny_models import save_tiny_model

MIB = 1 << 20
# On `reference`: keys and values of 16 tokens, in two layers of two heads of 12.
BLOCK = 2 * 16 * 2 * 2 * 12 * 4


@pytest.fixture
def memory(monkeypatch):
    def limit(available, swap=0):
        monkeypatch.setattr(machine, "available_memory", lambda: int(available))
        monkeypatch.setattr(machine, "obtainable_memory", lambda: int(available + swap))

    return limit


@pytest.fixture
def weights(tiny_llama):
    return Path(tiny_llama, "model.safetensors").stat().st_size


def blocks(model, **arguments):
    with LLM(model, device="cpu", **arguments) as llm:
        assert llm.generate("Hello", use_tqdm=False)[0].finished
        return llm.llm_engine.cache_config.num_gpu_blocks


def test_weights_beyond_the_memory_are_refused_before_their_download(hub, refusal, memory, weights):
    memory(weights - 1)
    assert re.match("The weights need 0.6 MiB, .*--quantization.*OCTAVO_SKIP_MEMORY_CHECK=1", refusal("a/llama"))
    memory(1.5 * weights)
    assert "The weights need 1.1 MiB" in refusal("a/llama", "--speculative-config", '{"model": "a/llama"}')
    assert "model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_ranks_refuse_too(refusal, tiny_llama, tmp_path):
    message = refusal(
        machines.save_headers(tmp_path, machines.GEMMA_2_9B, 1 << 50), "-tp", 2, "--tokenizer", tiny_llama
    )
    assert "The weights need 524288.0 GiB" in message and "for each of 2 ranks" in message


def test_a_rank_keeps_the_share_that_it_had_before_its_peers_loaded(tiny_llama, memory, weights, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("octavo.common.logs.logger.setLevel", lambda level: None)
    rank = Rank()
    memory(3 * weights)
    rank.plan(EngineArgs(tiny_llama, device="cpu"), ParallelRank(), RankAssignment(None, None, 1, 2))
    memory(1.8 * weights)
    rank.load()
    assert rank.measure().block_count > 0


def test_a_rank_chooses_for_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "read_environment", lambda: machines.machine(machines.A100, machines.T4))
    arguments = {"model": machines.save_headers(tmp_path, machines.GEMMA_2_9B, 1)}
    first = plan_model(EngineArgs(**arguments))
    second = first.on_gpu(1, machines.T4)
    assert second.choice == plan_model(EngineArgs(**arguments, device="cuda:1")).choice != first.choice


def test_what_fits_is_not_refused(tiny_llama, memory, weights, monkeypatch, caplog):
    memory(0.9 * weights)
    assert blocks(tiny_llama, quantization="int8") > 0
    assert blocks(tiny_llama, dtype="bfloat16") > 0
    memory(weights / 2, swap=weights)
    assert blocks(tiny_llama, max_model_len=64) == 4
    assert "The machine will swap" in caplog.text
    memory(weights / 2)
    monkeypatch.setenv("OCTAVO_SKIP_MEMORY_CHECK", "1")
    assert blocks(tiny_llama, max_model_len=64) == 4
    assert "may kill this process" in caplog.text


def test_a_tied_matrix_that_is_stored_twice_counts_once(tmp_path, memory):
    model = save_tiny_model(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    edit_tensors(model, {"lm_head.weight": load_file(path)["model.embed_tokens.weight"]})
    memory(path.stat().st_size - 1)
    assert blocks(model) > 0


def test_a_cache_that_memory_cannot_hold(tiny_llama, refusal, memory, monkeypatch, caplog):
    memory(100 * MIB)
    for flags in (["--kv-cache-memory-bytes", "1G"], ["--num-gpu-blocks-override", 100_000]):
        assert re.match(f"The KV cache would grow to .* 100.0 MiB of memory .*{flags[0]}", refusal(tiny_llama, *flags))
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    assert "VLLM_CPU_KVCACHE_SPACE" in refusal(tiny_llama)
    monkeypatch.setenv("OCTAVO_SKIP_MEMORY_CHECK", "yes")
    assert "must be 0 or 1" in refusal(tiny_llama)
    memory(100 * MIB, swap=500 * MIB)
    assert blocks(tiny_llama, backend="reference") == 512 * MIB // BLOCK
    assert "would grow to 512.0 MiB" in caplog.text


def test_the_default_cache_leaves_room_for_adapters(tiny_llama, memory, weights, tmp_path, caplog):
    adapter = load_file(Path(save_adapter(tmp_path, tiny_llama, r=16), "adapter_model.safetensors"))
    # Two in the slots and three kept, all in float32.
    adapters = 5 * sum(tensor.nbytes for tensor in adapter.values())
    memory(weights + 4 * MIB)
    settings = {"backend": "reference", "enable_lora": True, "max_loras": 2, "max_cpu_loras": 3}
    assert blocks(tiny_llama, max_lora_rank=16, **settings) == (4 * MIB - adapters) // 2 // BLOCK
    assert "Adapters" not in caplog.text
    assert blocks(tiny_llama, max_lora_rank=512, **settings) == MIB // BLOCK
    assert "Lower --max-lora-rank" in caplog.text


def fail_in_python():
    bytearray(1 << 60)


def fail_in_pytorch():
    torch.empty(1 << 60, dtype=torch.uint8)


def fail_to_map():
    raise OSError(errno.ENOMEM, "Cannot allocate memory")


@pytest.mark.parametrize("fail", [fail_in_python, fail_in_pytorch, fail_to_map])
def test_a_failed_allocation(tiny_llama, refusal, monkeypatch, fail):
    monkeypatch.setattr(tensor_files, "locate_tensors", lambda file: fail())
    assert re.match("Memory ran out .*--quantization", refusal(tiny_llama))


LIMITED = """
import os, sys, psutil
import octavo.engine.async_llm, octavo.executor.startup
from octavo import LLM
from octavo.cli.main import main

size = psutil.Process().memory_info().vms + (1 << 30)
psutil.Process().rlimit(psutil.RLIMIT_AS, (size, size))
# Its default cache would be far larger than the limit.
LLM(sys.argv[1], device="cpu", num_threads=1, max_num_seqs=100_000).close()
for skips in "01":
    os.environ["OCTAVO_SKIP_MEMORY_CHECK"] = skips
    flags = ["--port", "0", "--device", "cpu", "--num-threads", "1", "--kv-cache-memory-bytes", "8G"]
    assert main(["serve", sys.argv[1], *flags]) == 1
"""


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="Needs a limit on the address space.")
@pytest.mark.slow
def test_under_ulimit(tiny_llama):
    command = [sys.executable, "-c", LIMITED, tiny_llama]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    foreseen, met = re.findall("octavo error: (.*)", result.stderr)
    assert "available within `ulimit -v`" in foreseen
    assert met.startswith("Memory ran out") and "Raise `ulimit -v`" in met
