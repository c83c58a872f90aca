// The layers that keep a state: the causal convolution and the gated delta rule. A lane owns a channel or a column of
// the state, and tokens are taken one by one, so a chunk may end anywhere and no bit changes.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// A constant width of 0 stands for any.
template <int kWidth>
OCTAVO_INLINE void sum_taps(const ConvolutionTask& task) {
  const int width = kWidth > 0 ? kWidth : task.width, channels = task.channels;
  const float *inputs[kWidth > 0 ? kWidth : kMaxConvolutionWidth], *weights = task.weights, *bias = task.bias;
  for (int tap = 0; tap < width; ++tap) inputs[tap] = task.inputs[tap];
  float* output = task.output;
  const size_t ahead = task.ahead;
  const auto sum = [&](size_t i, int count) {
    Floats sums = load_up_to(bias + i, count);
    for (int tap = 0; tap < width; ++tap) {
      sums = multiply_add(load_up_to(inputs[tap] + i, count), load_up_to(weights + tap * channels + i, count), sums);
    }
    store_up_to(output + i, count, sums);
  };
  int i = 0;
  for (; i + kLanes <= channels; i += kLanes) {
    prefetch(inputs[width - 1] + ahead + i);
    prefetch(output + ahead + i);
    sum(i, kLanes);
  }
  if (i < channels) sum(i, channels - i);
}

inline void convolve(const ConvolutionTask& task) {
  if (task.width == 4) return sum_taps<4>(task);
  sum_taps<0>(task);
}

// A tile of 128 rows takes at most 16 KiB, so it stays in the first-level cache. Its pass needs 15 registers: 8 sums,
// 2 corrections, the decay, 3 broadcasts and the state.
constexpr int kDeltaVectors = 2;
constexpr int kDeltaColumns = kDeltaVectors * kLanes;

// A vector times a tile. Even and odd rows are summed apart, so that no sum waits for the one before it.
struct TileProduct {
  Floats sums[2][kDeltaVectors];

  OCTAVO_INLINE TileProduct() {
    OCTAVO_UNROLL for (int v = 0; v < kDeltaVectors; ++v) sums[0][v] = sums[1][v] = splat(0);
  }
  OCTAVO_INLINE void add(int parity, int v, Floats state, Floats factor) {
    sums[parity][v] = multiply_add(state, factor, sums[parity][v]);
  }
  OCTAVO_INLINE Floats total(int v) const { return sums[0][v] + sums[1][v]; }
};

// Calls body(row, parity) for each row of a tile. With `ahead`, it also prefetches half a tile from there.
template <typename Body>
OCTAVO_INLINE void each_tile_row(size_t rows, const float* ahead, const Body& body) {
  constexpr int kLineFloats = 16;
  size_t row = 0;
  OCTAVO_KEEP_LOOP for (; row + 1 < rows; row += 2) {
    if (ahead) {
      OCTAVO_UNROLL for (int i = 0; i < kDeltaColumns; i += kLineFloats)
          prefetch(ahead + row * (kDeltaColumns / 2) + i);
    }
    body(row, Constant<0>{});
    body(row + 1, Constant<1>{});
  }
  if (row < rows) body(row, Constant<0>{});
}

// Keys and queries are read as they came. These factors, which give them their lengths, go into the few values that
// they meet.
struct DeltaScales {
  float key, query;
};

// One pass over the tile for each token: it updates the state, and multiplies it by the query and by the next key.
template <bool kIsWhole>
OCTAVO_NOINLINE void advance_tile(const DeltaTask& task, const DeltaScales* scales, int column) {
  const int columns = kIsWhole ? kDeltaColumns : task.end_column - column;
  const size_t rows = task.key_size, tile_floats = rows * columns;
  const float* source = task.source + rows * column;
  float* const target = task.target + rows * column;
  // The first two passes fetch the next tile, so memory is busy throughout a step of decoding.
  const float* ahead = source + tile_floats;

  TileProduct recalled;
  const float* key = task.tokens[0].key;
  each_tile_row(rows, ahead, [&](size_t row, auto parity) {
    OCTAVO_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      recalled.add(parity.value, v, load_up_to(source + row * columns + v * kLanes, columns - v * kLanes),
                   splat(key[row]));
    }
  });

  for (int index = 0; index < task.count; ++index) {
    const DeltaToken &token = task.tokens[index], &next = task.tokens[smaller(index + 1, task.count - 1)];
    const float *query = token.query, *next_key = next.key;
    const Floats decay = splat(token.decay), kept = splat(-token.decay * scales[index].key);
    Floats corrections[kDeltaVectors];
    OCTAVO_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
      const Floats value = load_up_to(token.value + column + v * kLanes, columns - v * kLanes);
      corrections[v] = multiply_add(recalled.total(v), kept, value) * splat(token.beta * scales[index].key);
      prefetch(key + task.ahead + column + v * kLanes);
      prefetch(query + task.ahead + column + v * kLanes);
      prefetch(next.value + column + v * kLanes);
      if (token.output) prefetch(token.output + column + v * kLanes);
    }

    TileProduct output;
    recalled = TileProduct();
    each_tile_row(rows, index == 0 ? ahead + tile_floats / 2 : nullptr, [&](size_t row, auto parity) {
      const Floats own = splat(key[row]), asked = splat(query[row]), following = splat(next_key[row]);
      OCTAVO_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
        const size_t at = row * columns + v * kLanes;
        const int count = columns - v * kLanes;
        const Floats state = multiply_add(corrections[v], own, load_up_to(source + at, count) * decay);
        store_up_to(target + at, count, state);
        output.add(parity.value, v, state, asked);
        recalled.add(parity.value, v, state, following);
      }
    });
    if (token.output) {
      OCTAVO_UNROLL for (int v = 0; v < kDeltaVectors; ++v) {
        store_up_to(token.output + column + v * kLanes, columns - v * kLanes,
                    output.total(v) * splat(scales[index].query));
      }
    }
    source = target;
    key = next_key;
  }
}

OCTAVO_INLINE float squared_length(const float* values, int size) {
  Floats squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const Floats part = load_up_to(values + i, size - i);
    squares = multiply_add(part, part, squares);
  }
  return sum_lanes(squares) + 1e-6f;
}

inline void advance_delta_rule(const DeltaTask& task) {
  DeltaScales scales[kDeltaTokens];
  for (int index = 0; index < task.count; ++index) {
    const DeltaToken& token = task.tokens[index];
    scales[index] = {1 / sqrtf(squared_length(token.key, task.key_size)),
                     1 / sqrtf(squared_length(token.query, task.key_size) * float(task.key_size))};
  }
  int column = task.first_column;
  for (; column + kDeltaColumns <= task.end_column; column += kDeltaColumns) advance_tile<true>(task, scales, column);
  if (column < task.end_column) advance_tile<false>(task, scales, column);
}

}  // namespace octavo::OCTAVO_ISA
