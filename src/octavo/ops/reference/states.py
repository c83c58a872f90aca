"""The layers that keep a recurrent state, one sequence and one token at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from octavo.ops.interface import Batch, ConvolutionSpec, DeltaRuleSpec, StateLayer, StateUse
from octavo.ops.reference.activations import ACTIVATIONS


def state_chunks(batch: Batch) -> Iterator[tuple[slice, StateUse]]:
    """The rows of each sequence that is no padding."""
    uses = batch.state_uses.view(-1, len(StateUse._fields)).tolist()
    for (start, end), fields in zip(pairwise(batch.query_starts.tolist()), uses, strict=True):
        if (use := StateUse(*fields)).destination >= 0:
            yield slice(start, end), use


class ReferenceConvolution(StateLayer):
    """A slot holds the last inputs that stay, and then those of the draft tokens."""

    def __init__(
        self, spec: ConvolutionSpec, weight: Tensor, bias: Tensor | None, max_drafts: int, device: torch.device
    ) -> None:
        self._spec = spec
        self._weight = weight.to(device, torch.float32, copy=True)
        self._bias = 0.0 if bias is None else bias.to(device, torch.float32, copy=True)
        self._max_drafts = max_drafts
        self.allocate(0)

    def allocate(self, slot_count: int) -> None:
        self._slots = self._weight.new_empty(slot_count, self._spec.width - 1 + self._max_drafts, self._spec.channels)

    def __call__(self, *tables: Tensor, batch: Batch) -> Tensor:
        [x], kept = tables, self._spec.width - 1
        output = torch.zeros_like(x)
        for rows, use in state_chunks(batch):
            earlier = self._weight.new_zeros(kept, self._spec.channels)
            if use.source >= 0:
                earlier = self._slots[use.source, use.accepted_count : use.accepted_count + kept]
            inputs = torch.cat([earlier, x[rows].float()])
            count = len(inputs) - kept
            sums = torch.stack([inputs[tap : tap + count] for tap in range(kept + 1)], dim=2).mul(self._weight).sum(2)
            output[rows] = ACTIVATIONS[self._spec.activation](sums + self._bias).to(x.dtype)
            self._slots[use.destination, : kept + use.draft_count] = inputs[len(inputs) - kept - use.draft_count :]
        return output


class ReferenceDeltaRule(StateLayer):
    def __init__(
        self,
        spec: DeltaRuleSpec,
        decay_rates: Tensor,
        step_bias: Tensor,
        max_drafts: int,
        device: torch.device,
        advance: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._decay_rates = decay_rates.to(device, torch.float32, copy=True)
        self._step_bias = step_bias.to(device, torch.float32, copy=True)
        self._max_drafts = max_drafts
        self._advance = advance
        heads = torch.arange(spec.value_heads, device=device)
        self._key_heads = heads % spec.key_heads if spec.cycles_key_heads else heads * spec.key_heads // len(heads)
        self._widths = [spec.key_size, spec.value_size, 1, 1]
        self.allocate(0)

    def allocate(self, slot_count: int) -> None:
        spec, empty = self._spec, self._decay_rates.new_empty
        self._states = empty(slot_count, spec.value_heads, spec.key_size, spec.value_size)
        self._drafts = empty(slot_count, self._max_drafts, spec.value_heads, sum(self._widths))

    def __call__(self, *tables: Tensor, batch: Batch) -> Tensor:
        spec, (qkv, gates) = self._spec, tables
        queries, updates = self._prepare(qkv.float(), gates.float())
        output = qkv.new_zeros(len(qkv), spec.value_heads, spec.value_size)
        for rows, use in state_chunks(batch):
            state = self._states.new_zeros(self._states.shape[1:])
            if use.source >= 0:
                state = self._states[use.source]
                for update in self._drafts[use.source, : use.accepted_count]:
                    state = self._take_in(state, update)
            first_draft, kept = rows.stop - use.draft_count, state
            for row in range(rows.start, rows.stop):
                state = self._take_in(state, updates[row])
                output[row] = (queries[row, :, :, None] * state).sum(1)
                if row < first_draft:
                    kept = state
            self._states[use.destination] = kept
            self._drafts[use.destination, : use.draft_count] = updates[first_draft : rows.stop]
            self._advance()
        return output.flatten(1)

    def _prepare(self, qkv: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """For each token and value head: its query; and its key, value, beta and decay side by side."""
        spec, key_width = self._spec, self._spec.key_heads * self._spec.key_size
        *parts, values = qkv.split([key_width, key_width, spec.value_heads * spec.value_size], dim=1)
        heads = [part.unflatten(1, (spec.key_heads, -1))[:, self._key_heads] for part in parts]
        queries, keys = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6) for x in heads)
        b, a = gates.chunk(2, dim=1)
        decays = torch.exp(-self._decay_rates * functional.softplus(a + self._step_bias))
        columns = [keys, values.unflatten(1, (spec.value_heads, -1)), b.sigmoid()[..., None], decays[..., None]]
        return queries * spec.key_size**-0.5, torch.cat(columns, dim=2)

    def _take_in(self, state: Tensor, update: Tensor) -> Tensor:
        keys, values, betas, decays = update.split(self._widths, dim=1)
        state = state * decays[..., None]
        errors = (values - (keys[..., None] * state).sum(1)) * betas
        return torch.addcmul(state, keys[..., None], errors[:, None])
