"""A model's logprobs at every position of a given text, from Octavo and from Transformers."""

from array import array

import torch

from octavo.config.arguments import EngineArgs
from octavo.executor.batch import pack_batch
from octavo.executor.images import on_axes
from octavo.executor.loading.plan import plan_model
from octavo.executor.worker import Worker
from octavo.ops.interface import StepLimits
from octavo.scheduler.step import Chunk, StateSlots


def load_worker(model, **arguments):
    worker = Worker(plan_model(EngineArgs(str(model), **arguments)))
    worker.allocate(worker.measure().block_count)
    return worker


def octavo_logprobs(model, token_ids, *, decoded=8, chunk_size=200, **arguments):
    """Prefills in chunks, then feeds the last `decoded` tokens one by one, over blocks that are out of order."""
    worker, block_size = load_worker(model, **arguments), arguments.get("block_size", 16)
    layout = worker.plan.cache_layout
    group_count, row_count = worker.plan.group_count, -(-len(token_ids) // block_size)
    blocks = array(
        "i",
        [
            row * len(own) + index
            for row in reversed(range(row_count))
            for own in layout.pool_groups
            for index in reversed(range(len(own)))
        ],
    )
    decoder, limits = worker.model, StepLimits(1, row_count, group_count)
    program = worker.ops.step_program(lambda batch: decoder.head(decoder.forward(batch)), 0, limits)
    prefilled = len(token_ids) - decoded
    starts = [*range(0, prefilled, chunk_size), *range(prefilled, len(token_ids))]
    rows = []
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(token_ids)], strict=True)):
        # Every other chunk moves the state to another slot.
        state = layout.states and StateSlots((number - 1) // 2 % 2 if start else -1, number // 2 % 2)
        chunk = Chunk(0, start, token_ids[start:end], blocks[: -(-end // block_size) * group_count], True, state)
        batch = pack_batch([chunk], range(end - start), block_size, group_count)
        logits = program(on_axes(batch, getattr(decoder, "position_axes", 1)))
        rows.append(worker.ops.to_tensor(logits).cpu().log_softmax(1))
    return torch.cat(rows)


def transformers_logprobs(model, token_ids):
    """`model` is a name, a folder or a loaded model."""
    if not isinstance(model, torch.nn.Module):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    with torch.no_grad():
        return model.eval()(torch.tensor([token_ids])).logits[0].log_softmax(1)


def mean_kl(expected, actual):
    return float((expected.exp() * (expected - actual)).sum(1).mean())


def random_token_ids(count, vocabulary_size=509, seed=0):
    return torch.randint(vocabulary_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_matches_transformers(model, *, length=300, tolerance=2e-4, expected_model=None, **arguments):
    token_ids = random_token_ids(length)
    expected = transformers_logprobs(expected_model or model, token_ids)
    assert expected.std(1).min() > 0.5, "near-uniform logits would match anything"
    torch.testing.assert_close(octavo_logprobs(model, token_ids, **arguments), expected, atol=tolerance, rtol=0)
