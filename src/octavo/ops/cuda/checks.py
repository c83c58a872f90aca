"""Tries each kernel against `reference` before it is trusted with the model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from octavo.common.logs import logger
from octavo.ops.choice import Kernel
from octavo.ops.interface import AttentionSpec, Batch, CacheSpec, PagedAttention, Router, StateLayer, StateUse

# The error's norm over the result's, by the bytes of the narrowest type on the way. A wrong kernel is off by about 1.
_TOLERANCES = {4: 2e-3, 2: 4e-2, 1: 0.15}
_LONG_CONTEXT = 640
# The reference holds a window's keys in float32.
_LONGEST_WINDOW = 16384


class KernelChecks:
    """Remembers its verdicts, so that a kind of layer is tried once and a broken kernel is named once."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, Kernel] = {}
        self._warnings: set[tuple[str, Kernel]] = set()
        # For each kind of layer, the kernels in use.
        self.chosen: dict[str, dict[Kernel, None]] = {}

    def first_that_works(
        self, kind: str, shape: Hashable, candidates: Sequence[Kernel], trial: Callable[[Kernel], None]
    ) -> Kernel:
        """`trial` raises if its kernel fails. The last candidate is PyTorch's, and has no replacement."""
        if (kind, shape) not in self._verdicts:
            self._verdicts[kind, shape] = self._try(kind, candidates, trial)
        kernel = self._verdicts[kind, shape]
        self.chosen.setdefault(kind, {})[kernel] = None
        return kernel

    def has_failed(self, kernel: Kernel) -> bool:
        return any(failed == kernel for _, failed in self._warnings)

    def _try(self, kind: str, candidates: Sequence[Kernel], trial: Callable[[Kernel], None]) -> Kernel:
        for kernel, replacement in pairwise(candidates):
            try:
                trial(kernel)
            except Exception as error:  # Compilers and drivers raise anything.
                if (kind, kernel) not in self._warnings:
                    self._warnings.add((kind, kernel))
                    reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
                    logger.warning("%s: %s replaces %s, which failed its check (%s)", kind, replacement, kernel, reason)
            else:
                return kernel
        return candidates[-1]


def require_close(actual: Tensor, expected: Tensor, *dtypes: torch.dtype) -> None:
    if actual.shape != expected.shape:
        raise ArithmeticError(f"its result has the shape {list(actual.shape)}, and not {list(expected.shape)}")
    error = float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-20))
    if not error <= _TOLERANCES[min(dtype.itemsize for dtype in (actual.dtype, *dtypes))]:
        raise ArithmeticError(f"its result is {error:.1%} off the reference's")


def noise(rows: int, width: int, device: torch.device, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """From a generator of its own, because the global one is the user's."""
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def trial_angles(rows: int, head_size: int, device: torch.device) -> Tensor:
    turns = noise(rows, head_size // 2, device, torch.float32)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def try_paged_attention(
    layer: PagedAttention,
    reference: PagedAttention,
    plan: Callable[[Batch], None],
    spec: AttentionSpec,
    cache: CacheSpec,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Two prompts, a prompt beside a decoding sequence, and two that decode, over blocks out of order."""
    size = cache.block_size
    tables, lengths = [[3, 0], [1, 2]], [0, 0]
    for attention in (layer, reference):
        attention.allocate(4)
    for seed, counts in enumerate([(size + 3, size + 1), (2, 1), (1, 1)]):
        if seed == 1:
            # A full block, repeated, makes a context so long that its keys are split. As many blocks again lie before
            # any window, and have other keys and values.
            window = spec.window if spec.window and spec.window <= _LONGEST_WINDOW else 0
            repeats = -(-max(_LONG_CONTEXT // 2, window) // size)
            tables[0] = tables[1][:1] * repeats + tables[0][:1] * repeats + tables[0]
            lengths[0] += 2 * repeats * size
        spans = [range(length, length + count) for length, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        lists = Batch(
            token_ids=[0] * sum(counts),
            positions=[*spans[0], *spans[1]],
            slots=[
                table[at // size] * size + at % size for table, span in zip(tables, spans, strict=True) for at in span
            ],
            query_starts=[0, *accumulate(counts)],
            sequence_lengths=lengths,
            block_starts=[0, *accumulate(map(len, tables))],
            block_ids=tables[0] + tables[1],
            output_rows=[2, sum(counts) - 1] if seed == 0 else [],
            # Each prompt is one image.
            visible_ends=[span.stop for span in spans for _ in span] if spec.sees_whole_images and seed == 0 else [],
        )
        host = Batch(*[np.array(values, np.int32) for values in lists])
        batch = _on_device(host, device)
        qkv = noise(sum(counts), (spec.query_heads + 2 * spec.kv_heads) * spec.head_size, device, dtype, seed)
        angles = trial_angles(len(qkv), spec.head_size, device)
        expected = reference(qkv.float(), angles, batch)
        plan(host)
        require_close(layer(qkv, angles, batch), expected, cache.dtype)
        if len(rows := batch.output_rows):
            queries = layer.write(qkv, angles, batch)[rows]
            require_close(layer.attend_output_rows(queries, batch), expected[rows], cache.dtype)


def try_router(
    layer: Router, reference: Router, rows: int, count: int, device: torch.device, dtype: torch.dtype
) -> None:
    # No two of these are equal even in 16 bits, since a tie could be broken either way.
    steps = torch.arange(count, device=device)
    logits = (4 * (1 - steps % 2 * 2) * 2 ** (-(steps // 2) / 64)).to(dtype)[
        noise(rows, count, device, torch.float32).argsort(1)
    ]
    actual, expected = (
        weights.new_zeros(rows, count).scatter(1, indices.long(), weights)
        for indices, weights in (layer(logits), reference(logits))
    )
    require_close(actual, expected)


def try_state_layer(
    layer: StateLayer,
    reference: StateLayer,
    widths: Sequence[int],
    prompt_length: int,
    max_drafts: int,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """A prompt's state goes on in a copy and then in place, with drafts if there may be any, and beside padding."""
    drafts = min(max_drafts, 2)
    steps = [
        {StateUse(-1, 1): prompt_length},
        {StateUse(1, 0, 0, drafts): 1 + drafts, StateUse(-1, -1): 1},
        {StateUse(0, 0, min(drafts, 1)): 1, StateUse(1, 1): 1},
    ]
    for states in (layer, reference):
        states.allocate(2)
    for seed, counts in enumerate(steps):
        lists = Batch(*[[]] * len(Batch._fields))._replace(
            query_starts=[0, *accumulate(counts.values())], state_uses=list(counts)
        )
        batch = _on_device(Batch(*[np.array(values, np.int32).ravel() for values in lists]), device)
        tables = [noise(sum(counts.values()), width, device, dtype, seed) for width in widths]
        require_close(layer(*tables, batch=batch), reference(*(table.float() for table in tables), batch=batch))


def _on_device(host: Batch, device: torch.device) -> Batch:
    return Batch(*[torch.from_numpy(values).to(device) for values in host])
