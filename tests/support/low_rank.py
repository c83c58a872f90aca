"""Adapters made in memory, and Transformers' models with them merged in."""

import copy
import re
from dataclasses import replace

import torch

from octavo.lora.adapter import Adapter, LowRank


def random_update(outputs, inputs, rank, generator=None):
    down = torch.randn(rank, inputs, generator=generator) / inputs**0.5
    return LowRank(down.numpy(), (torch.randn(outputs, rank, generator=generator) * 0.5 / rank**0.5).numpy())


def adapt(model, seed, ranks=(3, 16, 6), only=""):
    """An adapter for the decoder's projections that match `only`, and a copy of the model that has it merged."""
    merged, updates, generator = copy.deepcopy(model), {}, torch.Generator().manual_seed(seed)
    for name, module in merged.named_modules():
        kind, found = type(module).__name__, re.search(r"\.(?:layers|h)\.(\d+\..*)", name)
        if kind in ("Linear", "Conv1D") and found and re.search(only, name) and not re.search("vis|gate$", name):
            weight = module.weight.data if kind == "Linear" else module.weight.data.T
            update = updates[found[1]] = random_update(*weight.shape, ranks[len(updates) % len(ranks)], generator)
            weight += torch.from_numpy(update.up @ update.down)
    assert updates
    return Adapter(bytes([seed]), updates), merged


def give_adapters(llm, choose):
    """From now on, each request takes the adapter that `choose(prompt's token ids)` gives."""
    run_all = llm._run_all

    def run_adapted(requests, *rest):
        return run_all([replace(request, adapter=choose(request.prompt_token_ids)) for request in requests], *rest)

    llm._run_all = run_adapted
    return llm
