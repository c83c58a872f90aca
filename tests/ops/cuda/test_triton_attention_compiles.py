from collections import Counter
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

import triton

from octavo.ops.cuda.triton_attention import TritonAttention, triton_packed_attention
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, Norm
from tests.support.cuda import SHARED_MEMORY, make_target
from tests.support.triton_compile import compile_launches

GEMMA = AttentionSpec(16, 8, 256, 0.06, window=4096, soft_cap=50.0, sees_whole_images=True)
GEMMA_FULL = AttentionSpec(16, 2, 512, 1.0)
QWEN = AttentionSpec(28, 4, 128, 0.09, has_sinks=True)
TOWER = AttentionSpec(16, 16, 80, 0.11, window=65)


def step(layer, target, spec, tokens, sequences, blocks, offset=0, has_image=False):
    """Nothing runs, so only shapes and alignments matter."""
    qkv = torch.empty(tokens, (spec.query_heads + 2 * spec.kv_heads) * spec.head_size, dtype=target.dtype)
    lengths = tokens, tokens, tokens, sequences + 1, sequences, sequences + 1, blocks, sequences, 0, tokens * has_image
    batch = Batch(*(torch.empty(offset + length, dtype=torch.int32)[offset:] for length in lengths))
    layer(qkv, torch.empty(tokens, spec.head_size), batch)


def record_variants():
    variants, run = {}, triton.JITFunction.run

    def record(*arguments, **options):
        kernel = run(*arguments, **options)
        variants[id(kernel)] = kernel

    triton.JITFunction.run = record
    return lambda: Counter(kernel.name for kernel in variants.values())


def launch_everything(capability):
    count_variants = record_variants()
    target = replace(make_target(torch.bfloat16, capability), multiprocessor_count=108)
    layer = TritonAttention(target, GEMMA, CacheSpec(torch.bfloat16, 16), [Norm(torch.ones(256), 1e-6)] * 3)
    layer.allocate(1)
    for shape in [(40, 2, 300), (32, 2, 300, 1, True), (1, 1, 1), (16, 16, 32, 1), (2, 1, 16, 3), (1, 1, 300, 2)]:
        step(layer, target, GEMMA, *shape)
    # A new batch must not stall a server with a compile.
    assert count_variants() == {"_rope": 1, "attend": 2, "merge": 2}

    target = make_target(torch.float16, capability)
    layer = TritonAttention(target, QWEN, CacheSpec(torch.float8_e4m3fn, 16), sinks=torch.zeros(28))
    step(layer, target, QWEN, 3, 2, 2)
    qkv = torch.empty(5, 48 * 80, dtype=target.dtype)
    triton_packed_attention(target, TOWER)(qkv, torch.empty(5, 80), torch.empty(2, dtype=torch.int32))

    step(TritonAttention(target, GEMMA_FULL, CacheSpec(torch.float16, 16)), target, GEMMA_FULL, 2, 1, 1)

    # The largest elements, on the GPUs with the least shared memory.
    if capability in (86, 120):
        target = make_target(torch.float32, capability)
        for spec in (GEMMA, GEMMA_FULL):
            step(TritonAttention(target, spec, CacheSpec(torch.float32, 16)), target, spec, 2, 1, 1)


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_kernels_compile_within_shared_memory(capability):
    kernels = compile_launches("tests.ops.cuda.test_triton_attention_compiles:launch_everything", capability)
    assert {kernel.name for kernel in kernels} == {"_rope", "attend", "merge"}
    assert max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[capability]
