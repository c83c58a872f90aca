"""The gated delta rule, a token at a time. A tile of a head's state stays in registers for a whole chunk.

Every launch follows from the shapes of tensors alone, so a step can be captured in a graph.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.cuda.target import Target
from octavo.ops.cuda.triton_rowwise import ceil_divide, power_of_two, sigmoid
from octavo.ops.cuda.triton_state_uses import count_sequences, load_state_use
from octavo.ops.interface import Batch, DeltaRuleSpec, StateLayer

# 64 for each thread of one warp, whose sums over the keys need no barrier.
_TILE_ELEMENTS = 2048


class TritonDeltaRule(StateLayer):
    def __init__(
        self, target: Target, spec: DeltaRuleSpec, decay_rates: Tensor, step_bias: Tensor, max_drafts: int
    ) -> None:
        self._spec = spec
        # The decay rate and then the step's bias, of each value head.
        self._parameters = torch.stack([part.to(target.device, torch.float32) for part in (decay_rates, step_bias)])
        self._max_drafts = max_drafts
        key_width = power_of_two(spec.key_size)
        self._columns = min(power_of_two(spec.value_size), max(1, _TILE_ELEMENTS // key_width))
        self._constants: dict[str, Any] = {
            "KEY_HEADS": spec.key_heads,
            "VALUE_HEADS": spec.value_heads,
            "CYCLES": spec.cycles_key_heads,
            "KEY_SIZE": spec.key_size,
            "VALUE_SIZE": spec.value_size,
            "KEY_WIDTH": key_width,
            "MAX_DRAFTS": max_drafts,
            "num_warps": 1,
        }
        self.allocate(0)

    def allocate(self, slot_count: int) -> None:
        spec, empty = self._spec, self._parameters.new_empty
        # The old slots go first: both may not fit.
        self._states = self._drafts = empty(0)
        self._states = empty(slot_count, spec.value_heads, spec.key_size, spec.value_size)
        # A draft token's key, value, beta and decay.
        self._drafts = empty(slot_count, spec.value_heads, self._max_drafts, spec.key_size + spec.value_size + 2)

    def __call__(self, *tables: Tensor, batch: Batch) -> Tensor:
        spec, (qkv, gates) = self._spec, tables
        count = count_sequences(batch, tables, [spec.qkv_width, 2 * spec.value_heads])
        output = qkv.new_empty(len(qkv), spec.value_heads * spec.value_size)
        if not len(qkv):
            return output
        lists = batch.query_starts, batch.state_uses
        shared = qkv.contiguous(), gates.contiguous(), self._parameters, self._drafts, *lists
        grid = (count, spec.value_heads, ceil_divide(spec.value_size, self._columns))
        _delta_rule[grid](*shared, self._states, output, spec.key_size**-0.5, COLUMNS=self._columns, **self._constants)
        if self._max_drafts:
            # Apart, because every tile of a head reads the old drafts' keys.
            grid = (count, spec.value_heads, self._max_drafts)
            _keep_drafts[grid](*shared, COLUMNS=power_of_two(spec.value_size), **self._constants)
        return output


@triton.jit(do_not_specialize=["query_starts", "state_uses"])
def _delta_rule(
    qkv,
    gates,
    parameters,
    drafts,
    query_starts,
    state_uses,
    states,
    output,
    query_scale,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    CYCLES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [sequences, value heads, tiles of a value's columns]. No column of a state depends on another."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    source, destination, accepted_count, draft_count = load_state_use(state_uses, sequence)
    rows, columns = tl.arange(0, KEY_WIDTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    tile = states + (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_inside = is_row[:, None] & is_column[None, :]
    state = tl.zeros((KEY_WIDTH, COLUMNS), tl.float32)
    if source >= 0:
        state = tl.load(tile + source * (VALUE_HEADS * KEY_SIZE * VALUE_SIZE), is_inside, other=0.0)
    if MAX_DRAFTS > 0:
        for draft in range(accepted_count):
            entry = drafts + ((source * VALUE_HEADS + head) * MAX_DRAFTS + draft) * (KEY_SIZE + VALUE_SIZE + 2)
            old_key, old_gates = tl.load(entry + rows, is_row, other=0.0), entry + KEY_SIZE + VALUE_SIZE
            old_value = tl.load(entry + KEY_SIZE + columns, is_column, other=0.0)
            state = _take_in(state, old_key, old_value, tl.load(old_gates), tl.load(old_gates + 1))

    first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    # The tokens that stay, and then the drafts.
    for part in tl.static_range(2 if MAX_DRAFTS > 0 else 1):
        last = end - draft_count * (1 - part)
        for token in range(first, last):
            query, key, value, beta, decay = _load_token(
                qkv, gates, parameters, token, head, rows, columns, KEY_HEADS, VALUE_HEADS, CYCLES, KEY_SIZE, VALUE_SIZE
            )
            state = _take_in(state, key, value, beta, decay)
            result = tl.where(destination >= 0, tl.sum(query[:, None] * state, 0) * query_scale, 0.0)
            offset = (head.to(tl.int64) + token * VALUE_HEADS) * VALUE_SIZE
            tl.store(output + offset + columns, result.to(output.dtype.element_ty), is_column)
        if (destination >= 0) & (part == 0):
            tl.store(tile + destination * (VALUE_HEADS * KEY_SIZE * VALUE_SIZE), state, is_inside)
        first = last


@triton.jit(do_not_specialize=["query_starts", "state_uses"])
def _keep_drafts(
    qkv,
    gates,
    parameters,
    drafts,
    query_starts,
    state_uses,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    CYCLES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    MAX_DRAFTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """The grid is [sequences, value heads, drafts]."""
    sequence, head, draft = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    _source, destination, _accepted_count, draft_count = load_state_use(state_uses, sequence)
    if (destination >= 0) & (draft < draft_count):
        token = tl.load(query_starts + sequence + 1) - draft_count + draft
        rows, columns = tl.arange(0, KEY_WIDTH), tl.arange(0, COLUMNS)
        _query, key, value, beta, decay = _load_token(
            qkv, gates, parameters, token, head, rows, columns, KEY_HEADS, VALUE_HEADS, CYCLES, KEY_SIZE, VALUE_SIZE
        )
        entry = drafts + ((destination * VALUE_HEADS + head) * MAX_DRAFTS + draft) * (KEY_SIZE + VALUE_SIZE + 2)
        tl.store(entry + rows, key, rows < KEY_SIZE)
        tl.store(entry + KEY_SIZE + columns, value, columns < VALUE_SIZE)
        tl.store(entry + KEY_SIZE + VALUE_SIZE, beta)
        tl.store(entry + KEY_SIZE + VALUE_SIZE + 1, decay)


@triton.jit
def _load_token(
    qkv,
    gates,
    parameters,
    token,
    head,
    rows,
    columns,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    CYCLES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
):
    """One value head's query and key, of length 1, those columns of its value, its beta and its decay."""
    key_head = head % KEY_HEADS if CYCLES else head // (VALUE_HEADS // KEY_HEADS)
    wide_token = tl.zeros_like(head).to(tl.int64) + token
    own = qkv + wide_token * (2 * KEY_HEADS * KEY_SIZE + VALUE_HEADS * VALUE_SIZE)
    query = _load_unit(own + key_head * KEY_SIZE + rows, rows < KEY_SIZE)
    key = _load_unit(own + (KEY_HEADS + key_head) * KEY_SIZE + rows, rows < KEY_SIZE)
    value = tl.load(own + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns, columns < VALUE_SIZE, other=0.0)
    own_gates = gates + wide_token * (2 * VALUE_HEADS) + head
    step = tl.load(own_gates + VALUE_HEADS).to(tl.float32) + tl.load(parameters + VALUE_HEADS + head)
    softplus = tl.where(step < 0, 0.0, step) + tl.log(1 + tl.exp(-tl.abs(step)))
    decay = tl.exp(-tl.load(parameters + head) * softplus)
    return query, key, value.to(tl.float32), sigmoid(tl.load(own_gates).to(tl.float32)), decay


@triton.jit
def _load_unit(pointers, mask):
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _take_in(state, key, value, beta, decay):
    state *= decay
    return state + key[:, None] * ((value - tl.sum(key[:, None] * state, 0)) * beta)[None, :]
