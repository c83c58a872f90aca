import dataclasses

import numpy as np
import pytest
import torch

pytest.importorskip("gguf")
pytest.importorskip("peft")

from octavo import LLM
from octavo.lora.request import LoRARequest
from octavo.ops.cuda.adapters import GpuAdapterRows
from octavo.ops.reference.backend import ReferenceOps
from tests.models.test_adapters import assert_generates_as_merged, assert_step_matches_merged, load
from tests.ops.cuda.test_backend import SMALL
from tests.support.logits import random_token_ids
from tests.support.low_rank import random_update
from tests.support.peft_adapters import SCORED, assert_matches, peft_model, save_vocabulary_adapter
from tests.support.quantized_models import save_quantized
from tests.support.tiny_models import save_tiny_model


def test_updates_match_reference_on_both_sides_of_the_largest_graph(target):
    pairs = [(rows, rows.updates(33, 50)) for rows in (GpuAdapterRows(target, 3, 8), ReferenceOps().adapter_rows(3, 8))]
    loads = [(slot, rank and random_update(33, 50, rank)) for slot, rank in [(0, 8), (1, 8), (2, 5), (0, 3), (1, None)]]
    for slot, update in loads:
        for _, updates in pairs:
            updates.load(slot, update)
    for count, is_adapted in [(600, True), (600, False), (9, True), (9, False), (512, True)]:
        x, slots = torch.randn(count, 50), np.arange(count, dtype=np.int32) % 4 - 1
        products = [torch.zeros(count, 33, device=target.device), torch.zeros(count, 33)]
        for (rows, updates), product in zip(pairs, products, strict=True):
            rows.assign(slots if is_adapted else None)
            updates.add_to(product, x.to(product.device))
        assert bool(products[1].any()) == is_adapted
        torch.testing.assert_close(products[0].cpu(), products[1])


def test_an_update_beyond_the_range_of_float16(target):
    rows, update = GpuAdapterRows(dataclasses.replace(target, dtype=torch.float16), 1, 8), random_update(33, 50, 8)
    updates, x = rows.updates(33, 50), torch.randn(4, 50)
    updates.load(0, update._replace(down=update.down / 2**22, up=update.up * 2**22))
    rows.assign(np.zeros(4, np.int32))
    product = torch.zeros(4, 33, dtype=torch.float16, device=target.device)
    updates.add_to(product, x.to(product))
    expected = x @ torch.from_numpy(update.up @ update.down).T
    assert (product.cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_graphs_follow_the_adapters(tiny_llama, replays):
    assert_generates_as_merged(tiny_llama, load(tiny_llama), lengths=(9, 3, 4, 5), max_tokens=3, **SMALL)
    assert 4 in replays


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_the_embeddings_and_the_head_in_graphs(tiny_llama, tmp_path, replays):
    """The adapted request ends first, so that both programs are replayed."""
    adapter = LoRARequest("a", 1, save_vocabulary_adapter(tmp_path, tiny_llama))
    prompts, requests = [random_token_ids(length, seed=length) for length in (3, 4, 5)], [None, adapter, None]
    params = [SCORED.clone() for _ in prompts]
    params[0].max_tokens, params[1].max_tokens, params[2].max_tokens = 5, 3, 3
    with LLM(tiny_llama, enable_lora=True, max_loras=2, max_lora_rank=4, **SMALL) as llm:
        outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    for output, request in zip(outputs, requests, strict=True):
        assert_matches(output, peft_model(tiny_llama, request and request.path))
    assert {1, 4} <= set(replays)


def test_a_quantised_base(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    source = save_tiny_model(tmp_path / "source", "qwen2", **sizes)
    oracle = save_quantized(source, tmp_path / "awq", "awq", group_size=32)
    assert_step_matches_merged(tmp_path / "awq", oracle, tolerance=2e-3, backend="cuda", dtype="float32")
