"""The causal convolution and its state, in one launch that follows from the shapes of tensors alone."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_attention_kernels import locate_tile
from octavo.ops.cuda.triton_rowwise import activate, ceil_divide, power_of_two
from octavo.ops.cuda.triton_state_uses import count_sequences, load_state_use
from octavo.ops.interface import Batch, ConvolutionSpec, StateLayer

_TILE_TOKENS, _TILE_CHANNELS = 16, 128


class TritonConvolution(StateLayer):
    """A slot holds the last inputs that stay, and then those of the draft tokens."""

    def __init__(
        self, target: Target, spec: ConvolutionSpec, weight: Tensor, bias: Tensor | None, max_drafts: int
    ) -> None:
        self._spec = spec
        # [width, channels]
        self._weight = weight.to(target.device, torch.float32).T.clone(memory_format=torch.contiguous_format)
        self._bias = None if bias is None else bias.to(target.device, torch.float32, copy=True).contiguous()
        self._slot_rows = spec.width - 1 + max_drafts
        self.allocate(0)

    def allocate(self, slot_count: int) -> None:
        # The old slots go first: both may not fit.
        self._slots = torch.empty(0)
        self._slots = self._weight.new_empty(slot_count, self._slot_rows, self._spec.channels)

    def __call__(self, *tables: Tensor, batch: Batch) -> Tensor:
        spec, [x] = self._spec, tables
        sequence_count = count_sequences(batch, tables, [spec.channels])
        output = x.new_empty(x.shape)
        # Only a sequence's first tile reads the old state, so the same one can write the new.
        tokens = max(_TILE_TOKENS, power_of_two(spec.width))
        if len(x):
            _convolve[len(x) // tokens + sequence_count, ceil_divide(spec.channels, _TILE_CHANNELS)](
                x, output, self._slots, self._weight, self._bias, batch.query_starts, batch.state_uses,
                sequence_count, x.stride(0), spec.channels, spec.width, self._slot_rows,
                power_of_two(max(self._slot_rows, 1)), spec.activation, tokens, _TILE_CHANNELS,
            )  # fmt: skip
        return output


@triton.jit(do_not_specialize=["query_starts", "state_uses", "sequence_count"])
def _convolve(
    x,
    output,
    slots,
    weight,
    bias,
    query_starts,
    state_uses,
    sequence_count,
    x_stride,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    PADDED_SLOT_ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The grid is [tiles of tokens, tiles of channels]."""
    sequence, first = locate_tile(tl.program_id(0), query_starts, sequence_count, 1, TOKENS)
    start = tl.load(query_starts + sequence).to(tl.int64)
    count = tl.load(query_starts + sequence + 1) - start
    if first >= count:
        return
    source, destination, accepted_count, draft_count = load_state_use(state_uses, sequence)
    channels = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    is_channel = channels < CHANNELS
    # Both lead to the chunk's first token.
    new = x + start * x_stride + channels
    old = slots + (source * SLOT_ROWS + accepted_count + WIDTH - 1) * CHANNELS + channels
    earliest = tl.where(source >= 0, 1 - WIDTH, 0)

    tokens = (first + tl.arange(0, TOKENS))[:, None]
    is_inside = (tokens < count) & is_channel
    sums = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        inputs = _load_inputs(new, old, tokens + (tap + 1 - WIDTH), is_inside, earliest, x_stride, CHANNELS)
        sums += inputs * tl.load(weight + tap * CHANNELS + channels, is_channel, other=0.0)
    if bias is not None:
        sums += tl.load(bias + channels, is_channel, other=0.0)
    results = tl.where(destination >= 0, activate(sums, ACTIVATION), 0.0)
    tl.store(output + (start + tokens) * CHANNELS + channels, results.to(output.dtype.element_ty), is_inside)

    if (first == 0) & (destination >= 0):
        rows = tl.arange(0, PADDED_SLOT_ROWS)[:, None]
        row_count = WIDTH - 1 + draft_count
        is_kept = (rows < row_count) & is_channel
        kept = _load_inputs(new, old, count - row_count + rows, is_kept, earliest, x_stride, CHANNELS)
        # In place, a thread overwrites rows that others read.
        tl.debug_barrier()
        tl.store(slots + (destination * SLOT_ROWS + rows) * CHANNELS + channels, kept, is_kept)


@triton.jit
def _load_inputs(new, old, tokens, mask, earliest, x_stride, CHANNELS: tl.constexpr):
    """Tokens below 0 come before the chunk, and those below `earliest` are zero."""
    inputs = tl.load(new + tokens.to(tl.int64) * x_stride, mask & (tokens >= 0), other=0.0).to(tl.float32)
    return inputs + tl.load(old + tokens * CHANNELS, mask & (tokens < 0) & (tokens >= earliest), other=0.0)
