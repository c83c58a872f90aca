"""Attention with an online softmax, over a paged cache or over packed segments.

A row is one query head of one token. A tile takes consecutive rows of one sequence and one KV head, so the heads
of a group share each read of the keys, and a decode step still fills a matrix product. Scores are in base 2.
"""

from __future__ import annotations

import triton
import triton.language as tl

# Finite, so that a row with no keys yet never subtracts infinities.
_LOWEST = tl.constexpr(-1e30)


# Nothing that changes from step to step may cause another compile, and that includes the alignment of a list.
@triton.jit(
    do_not_specialize=[
        *("query_starts", "sequence_lengths", "block_starts", "block_ids", "sequence_count"),
        *("visible_ends", "visible_count"),
    ]
)
def attend(
    queries,
    keys,
    values,
    output,
    partials,
    query_starts,
    sequence_lengths,
    block_starts,
    block_ids,
    sequence_count,
    visible_ends,
    visible_count,  # 0 in a step in which no token sees ahead
    sinks,
    query_stride,
    key_stride,
    value_stride,
    score_scale,
    soft_cap,
    output_scale,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    STORAGE: tl.constexpr,
    PRODUCT: tl.constexpr,
    IS_DECODE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORTEST_SPAN: tl.constexpr,
):
    """The grid is [tiles, KV heads, splits]. With several splits, results go to `partials` for `merge`.

    With a cache, a launch takes either the sequences of one token (`IS_DECODE`) or all the others. Without one,
    a token sees its whole segment, or a window on both sides.
    """
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    split_count = tl.num_programs(2)
    if IS_DECODE:
        sequence = tl.program_id(0) // ((GROUP + ROWS - 1) // ROWS)
        first_row = tl.program_id(0) % ((GROUP + ROWS - 1) // ROWS) * ROWS
    else:
        # Late tokens have the most keys, so they start first.
        sequence, first_row = locate_tile(
            tl.num_programs(0) - 1 - tl.program_id(0), query_starts, sequence_count, GROUP, ROWS
        )
    query_start = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - query_start
    is_idle = first_row >= query_count * GROUP
    if IS_DECODE:
        is_idle = query_count != 1
    elif block_ids is not None:
        is_idle = is_idle | (query_count == 1)
    if is_idle:
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens = rows // GROUP
    heads = kv_head * GROUP + rows % GROUP
    is_row = tokens < query_count
    table_rows = (query_start + tokens).to(tl.int64)
    columns = tl.arange(0, WIDTH)[None, :]
    is_column = columns < HEAD_SIZE
    query_offsets = table_rows * query_stride + heads * HEAD_SIZE
    query = tl.load(queries + query_offsets[:, None] + columns, is_row[:, None] & is_column, other=0.0).to(PRODUCT)

    # Some row sees each key from `start` to `end`.
    start = 0
    end = query_count
    earlier = 0
    last_token = (first_row + ROWS - 1) // GROUP
    if block_ids is not None:
        blocks = block_ids + tl.load(block_starts + sequence)
        earlier = tl.load(sequence_lengths + sequence) - query_count
        row_ends = earlier + tokens + 1
        end = earlier + tl.minimum(query_count, last_token + 1)
        if visible_ends is not None:
            ahead = tl.load(visible_ends + table_rows, is_row & (table_rows < visible_count), other=0)
            row_ends = tl.maximum(row_ends, ahead)
            end = tl.maximum(end, tl.max(ahead, 0))
    elif WINDOW is not None:
        row_ends = tl.minimum(tokens + WINDOW, query_count)
        end = tl.minimum(last_token + WINDOW, query_count)
    if WINDOW is not None:
        start = tl.maximum(earlier + first_row // GROUP + 1 - WINDOW, 0)
    span = tl.maximum((end - start + split_count * KEYS - 1) // (split_count * KEYS) * KEYS, SHORTEST_SPAN)
    start += split * span
    end = tl.minimum(end, start + span)

    keys += kv_head * HEAD_SIZE
    values += kv_head * HEAD_SIZE
    highest = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    if sinks is not None:
        # A key with no value, which the first split has already seen.
        highest = tl.where(split == 0, tl.maximum(tl.load(sinks + heads), highest), highest)
        total = tl.where(highest > _LOWEST, 1.0, total)
    mixed = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for first_key in range(start, end, KEYS):
        key_positions = first_key + tl.arange(0, KEYS)
        # What lies past the end is never read, since it may be NaN, which a weight of zero would not hide.
        is_key = key_positions < end
        if block_ids is None:
            slots = (query_start + key_positions).to(tl.int64)
        else:
            slots = tl.load(blocks + key_positions // BLOCK_SIZE, is_key, other=0).to(tl.int64) * BLOCK_SIZE
            slots += key_positions % BLOCK_SIZE
        key = tl.load(keys + slots[:, None] * key_stride + columns, is_key[:, None] & is_column, other=0)
        value = tl.load(values + slots[:, None] * value_stride + columns, is_key[:, None] & is_column, other=0)
        if STORAGE != "float":
            key = _widen(key, STORAGE)
            value = _widen(value, STORAGE)

        scores = tl.dot(query, tl.trans(key.to(PRODUCT)), input_precision="ieee") * score_scale
        if soft_cap is not None:
            # The scale holds 2 / cap, which makes this cap * tanh(score / cap).
            scores = soft_cap - 2.0 * soft_cap / (tl.exp2(scores) + 1.0)
        # Every tile is masked: a branch here would stop Triton 3.1 from fetching ahead.
        if IS_DECODE or (block_ids is None and WINDOW is None):
            is_visible = is_key[None, :]
        else:
            # Spans are whole tiles, so a real row cannot see past `end`.
            is_visible = key_positions[None, :] < row_ends[:, None]
            if WINDOW is not None:
                is_visible = is_visible & (key_positions[None, :] > (earlier + tokens)[:, None] - WINDOW)
        scores = tl.where(is_visible, scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        highest = new_highest
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(PRODUCT), value.to(PRODUCT), mixed * decay[:, None], input_precision="ieee")

    # With no keys, the result is zero, and weighs nothing in the merge.
    total = tl.where(total == 0.0, 1.0, total)
    mixed *= (output_scale / total)[:, None]
    query_heads = tl.num_programs(1) * GROUP
    if split_count == 1:
        offsets = (table_rows * query_heads + heads) * HEAD_SIZE
        tl.store(output + offsets[:, None] + columns, mixed.to(output.dtype.element_ty), is_row[:, None] & is_column)
    elif partials is not None:
        owners = table_rows
        if IS_DECODE:
            owners = (sequence + tokens).to(tl.int64)
        entries = partials + ((owners * query_heads + heads) * split_count + split) * (WIDTH + 4)
        tl.store(entries[:, None] + columns, mixed, is_row[:, None])
        tl.store(entries + WIDTH, highest + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["query_starts", "sequence_count", "split_count"])
def merge(
    partials,
    output,
    query_starts,
    sequence_count,
    split_count,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_DECODE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    """The grid is [owners, query heads]. An owner is a sequence in decode, and else a token.

    `partials` is [owners, query heads, splits, WIDTH + 4]: a result, the log of its weight, and padding to 16 bytes.
    """
    owner = tl.program_id(0)
    if IS_DECODE:
        token = tl.load(query_starts + owner)
        is_idle = tl.load(query_starts + owner + 1) - token != 1
    else:
        token = owner
        sequence = _find_sequence(token, query_starts, sequence_count, 1, 1, 0)
        is_idle = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence) == 1
    if is_idle:
        return
    splits = tl.arange(0, MOST_SPLITS)
    columns = tl.arange(0, WIDTH)
    is_split = splits < split_count
    head = tl.program_id(1)
    entries = partials + ((owner.to(tl.int64) * tl.num_programs(1) + head) * split_count + splits) * (WIDTH + 4)
    logs = tl.load(entries + WIDTH, is_split, other=float("-inf"))
    results = tl.load(entries[:, None] + columns[None, :], is_split[:, None], other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    mixed = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    offset = (token.to(tl.int64) * tl.num_programs(1) + head) * HEAD_SIZE
    tl.store(output + offset + columns, mixed.to(output.dtype.element_ty), columns < HEAD_SIZE)


@triton.jit
def locate_tile(tile, query_starts, sequence_count, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """A tile's sequence and first row. Each sequence gets a spare tile, which makes a table of tiles needless."""
    sequence = _find_sequence(tile, query_starts, sequence_count, GROUP, ROWS, 1)
    return sequence, (tile - tl.load(query_starts + sequence) * GROUP // ROWS - sequence) * ROWS


@triton.jit
def _find_sequence(tile, query_starts, sequence_count, GROUP: tl.constexpr, ROWS: tl.constexpr, SPARE: tl.constexpr):
    """The last sequence whose first tile is not after this one."""
    low = tile * 0
    high = sequence_count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(query_starts + middle) * GROUP // ROWS + middle * SPARE <= tile
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    return low


@triton.jit
def _widen(bits, STORAGE: tl.constexpr):
    """8-bit floats, given as int8, to float16 without loss."""
    if STORAGE == "e4m3":
        halves = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif STORAGE == "e4m3 bits":
        # Leaves the exponent's bias alone, so the result is 256 times too small, subnormals included.
        # The mask drops the second copy of the sign.
        halves = ((bits.to(tl.int16) << 7) & -0x4080).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        halves = (bits.to(tl.int16) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    return halves
