"""Reads a tile of a weight, in any of its forms, into registers."""

import triton
import triton.language as tl


@triton.jit
def load_columns(rows, start, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    """COUNT elements from each of the pointers `rows`, with zeros past WIDTH. `start` is a multiple of COUNT."""
    columns = (start + tl.arange(0, COUNT))[None, :]
    if WIDTH % COUNT == 0:
        values = tl.load(rows[:, None] + columns)
    else:
        values = tl.load(rows[:, None] + columns, mask=columns < WIDTH, other=0.0)
    return values


@triton.jit
def load_level(level, outputs, columns, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """The numbers of the groups that hold those columns, in float32. Past the row's end, the last one repeats."""
    COUNT: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    groups = tl.minimum(columns // GROUP, COUNT - 1)
    return tl.load(level + outputs * COUNT + groups).to(tl.float32)


@triton.jit
def load_levels(inner, outer, outputs, columns, COLUMNS: tl.constexpr, GROUP: tl.constexpr, OUTER_GROUP: tl.constexpr):
    values = load_level(inner, outputs, columns, COLUMNS, GROUP)
    if OUTER_GROUP > 0:
        values *= load_level(outer, outputs, columns, COLUMNS, OUTER_GROUP)
    return values


@triton.jit
def load_values(
    codes, table, outputs, step, KIND: tl.constexpr, BITS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """[outputs, DEPTH]: what the codes stand for before any zero point or scale. An integer comes with 2**23 added.

    Past the row's end they are finite, and meet activations of zero.
    """
    if KIND == "float":
        values = load_columns(codes + outputs * COLUMNS, step * DEPTH, COLUMNS, DEPTH)
    elif KIND == "e4m3":
        octets = load_columns(codes + outputs * COLUMNS, step * DEPTH, COLUMNS, DEPTH)
        values = octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif KIND == "e4m3 bits":
        octets = load_columns(codes + outputs * COLUMNS, step * DEPTH, COLUMNS, DEPTH)
        # With the sign on top and the other seven bits under the highest of the exponent, the float16 is 2**-8 of
        # the value, subnormal or not. The code for NaN, which no sound weight holds, becomes 480.
        halves = ((octets.to(tl.int32) << 7) & 0xBF80).to(tl.int16)
        values = halves.to(tl.float16, bitcast=True) * tl.full((), 256, tl.float16)
    elif KIND == "table":
        WORDS: tl.constexpr = (COLUMNS + 31) // 32 * 4
        words = load_columns(codes + outputs * WORDS, step * (DEPTH // 8), WORDS, DEPTH // 8)
        # Not joined like the integers, whose layout would send a tile of pointers through shared memory.
        nibbles = tl.arange(0, 8)[None, None, :]
        numbers = (words[:, :, None] >> (nibbles % 4 * 8 + nibbles // 4 * 4)) & 15
        values = tl.load(table + tl.reshape(numbers, (outputs.shape[0], DEPTH)))
    elif KIND == "quartets":
        values = _load_entries(codes, table, outputs, step, 4, BITS, COLUMNS, DEPTH)
    elif KIND == "octets":
        values = _load_entries(codes, table, outputs, step, 8, BITS, COLUMNS, DEPTH)
    else:
        quartets = _load_quartets(codes, outputs, step, BITS, COLUMNS, DEPTH)
        # A join keeps a word's codes in the thread that loaded it.
        even = tl.join(quartets & 0xFF, (quartets >> 16) & 0xFF)
        odd = tl.join((quartets >> 8) & 0xFF, (quartets >> 24) & 0xFF)
        numbers = tl.reshape(tl.join(even, odd), (outputs.shape[0], DEPTH))
        # Into the mantissa of 2**23: a conversion from an integer has a quarter of the throughput.
        values = (numbers | 0x4B000000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _load_entries(
    codes, table, outputs, step, SIZE: tl.constexpr, BITS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """[outputs, DEPTH] values from a codebook, whose indices have BITS. See `weights/codebooks.py`."""
    UNITS: tl.constexpr = (COLUMNS + 31) // 32
    COUNT: tl.constexpr = 32 // SIZE
    SIGN_BYTES: tl.constexpr = 4 * (BITS < 12)
    UNIT_BYTES: tl.constexpr = COUNT * BITS // 8 + SIGN_BYTES
    columns = tl.arange(0, DEPTH)[None, :]
    units = (
        codes + (outputs[:, None] * UNITS + tl.minimum(step * (DEPTH // 32) + columns // 32, UNITS - 1)) * UNIT_BYTES
    )
    entries = columns % 32 // SIZE
    indices = tl.load(units + entries).to(tl.int32)
    if BITS > 8:
        first_bit = entries * (BITS - 8)
        high = tl.load(units + COUNT + SIGN_BYTES + first_bit // 8).to(tl.int32)
        indices |= ((high >> (first_bit % 8)) & ((1 << (BITS - 8)) - 1)) << 8
    if SIGN_BYTES > 0:
        signs = tl.load(units + COUNT + columns % 4).to(tl.int32)
        indices |= ((signs >> (columns // 4 % 2 * 4 + columns % 32 // 8)) & 1) << BITS
    return tl.load(table + indices * SIZE + columns % SIZE)


@triton.jit
def _load_quartets(codes, outputs, step, BITS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """[outputs, DEPTH / 4] words, each with four neighbouring codes in its bytes. See `weights/codes.py`."""
    UNITS: tl.constexpr = (COLUMNS + 31) // 32
    rows = codes + outputs * (UNITS * BITS)
    if BITS == 8:
        quartets = load_columns(rows, step * (DEPTH // 4), UNITS * 8, DEPTH // 4)
    else:
        if BITS == 4:
            low = load_columns(rows, step * (DEPTH // 8), UNITS * 4, DEPTH // 8)
            first, second = low & 0x0F0F0F0F, (low >> 4) & 0x0F0F0F0F
        elif BITS < 4:
            words = tl.arange(0, DEPTH // 8)[None, :]
            units = rows[:, None] + tl.minimum(step * (DEPTH // 32) + words // 4, UNITS - 1) * BITS
            if BITS == 1:
                low = (tl.load(units) >> (words % 4)) & 0x11111111
            else:
                low = (tl.load(units + words % 4 // 2) >> (words % 2 * 2)) & 0x33333333
            if BITS == 3:
                low |= ((tl.load(units + 2) >> (words % 4)) & 0x11111111) << 2
            first, second = low & 0x0F0F0F0F, (low >> 4) & 0x0F0F0F0F
        else:
            EXTRA: tl.constexpr = BITS - 4
            FIELD: tl.constexpr = 0x01010101 * (2 * EXTRA - 1)
            words = tl.arange(0, DEPTH // 8)[None, :]
            units = rows[:, None] + tl.minimum(step * (DEPTH // 32) + words // 4, UNITS - 1) * BITS
            # Counting the bits above the nibbles along one byte of each of their words.
            first_bit = words % 4 * (2 * EXTRA)
            low = tl.load(units + words % 4)
            high = tl.load(units + 4 + first_bit // 8) >> (first_bit % 8)
            first = (low & 0x0F0F0F0F) | ((high & FIELD) << 4)
            second = ((low >> 4) & 0x0F0F0F0F) | (((high >> EXTRA) & FIELD) << 4)
        quartets = tl.reshape(tl.join(first, second), (outputs.shape[0], DEPTH // 4))
    return quartets
