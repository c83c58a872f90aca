// The two halves of a low-rank update, on rows that are scattered through a batch. The panels of the float product
// would pad a rank of 16 to 32, and reading the adapters is most of their cost.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// How far a pass over an update looks ahead.
constexpr int kPrefetchBytes = 4096;

// Half of the registers hold sums.
constexpr int kDownRows = kRegisters / 2 / kRankUnit;
constexpr int kUpRows = kRegisters / 2 / kPanelVectors > 0 ? kRegisters / 2 / kPanelVectors : 1;

// An update's values are float32, or the bits of float16.
OCTAVO_INLINE Floats load_stored(const float* values) { return load(values); }
OCTAVO_INLINE Floats load_stored(const uint16_t* values) {
  return load_float16(reinterpret_cast<const uint8_t*>(values));
}

template <typename Body>
OCTAVO_INLINE void with_stored(const LowRankHalf& half, const Body& body) {
  if (half.is_float16) return body(static_cast<const uint16_t*>(half.values));
  body(static_cast<const float*>(half.values));
}

// A lane sums every kLanes-th input in order, whichever rows share the tile.
template <int kRows, typename Stored>
OCTAVO_NOINLINE void down_tile(const Stored* down, float scale, const float* input, int width, const int32_t* rows,
                               float* narrow, size_t stride) {
  Floats sums[kRows][kRankUnit];
  const float* sources[kRows];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    sources[row] = input + size_t(rows[row]) * width;
    OCTAVO_UNROLL for (int r = 0; r < kRankUnit; ++r) sums[row][r] = splat(0);
  }
  for (int i = 0; i < width; i += kLanes) {
    const Stored* line = down + (i - i % kDownLine) * kRankUnit + i % kDownLine;
    Floats values[kRows];
    if (i + kLanes <= width) {
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) values[row] = load(sources[row] + i);
    } else {
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) values[row] = load_up_to(sources[row] + i, width - i);
    }
    OCTAVO_UNROLL for (int r = 0; r < kRankUnit; ++r) {
      prefetch(reinterpret_cast<const uint8_t*>(line + r * kDownLine) + kPrefetchBytes);
      const Floats weights = load_stored(line + r * kDownLine);
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) sums[row][r] =
          multiply_add(weights, values[row], sums[row][r]);
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int r = 0; r < kRankUnit; ++r) narrow[rows[row] * stride + r] = sum_lanes(sums[row][r]) * scale;
  }
}

inline void project_down(const LowRankHalf& down, float scale, const float* input, int width, const int32_t* rows,
                         int count, float* narrow, size_t stride) {
  const size_t padded_width = size_t(width + kDownLine - 1) / kDownLine * kDownLine;
  for (int first = 0; first < count; first += kDownRows) {
    with_constant<kDownRows>(smaller(kDownRows, count - first), [&](auto tile) {
      with_stored(down, [&](auto values) {
        for (int r = 0; r < down.rank; r += kRankUnit) {
          down_tile<decltype(tile)::value>(values + r * padded_width, scale, input, width, rows + first, narrow + r,
                                           stride);
        }
      });
    });
  }
}

template <int kRows, typename Stored>
OCTAVO_NOINLINE void up_tile(const Stored* up, int rank, const float* narrow, size_t stride, const int32_t* rows,
                             int first_row, float* output) {
  Floats sums[kRows][kPanelVectors];
  const float* sources[kRows];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    sources[row] = narrow + rows[row] * stride;
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[row][v] = splat(0);
  }
  for (int r = 0; r < rank; ++r, up += kPanelWidth) {
    // The next panel, which this thread is likely to take.
    const uint8_t* later = reinterpret_cast<const uint8_t*>(up + rank * kPanelWidth);
    prefetch(later);
    if constexpr (kPanelWidth * sizeof(Stored) > 64) prefetch(later + 64);
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats value = splat(sources[row][r]);
      OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[row][v] =
          multiply_add(load_stored(up + v * kLanes), value, sums[row][v]);
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    float* target = output + (rows[row] - first_row) * kPanelWidth;
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v)
        store(target + v * kLanes, load(target + v * kLanes) + sums[row][v]);
  }
}

inline void project_up(const LowRankHalf& up, const float* narrow, size_t stride, const int32_t* rows, int count,
                       int first_row, float* sums) {
  for (int first = 0; first < count; first += kUpRows) {
    with_constant<kUpRows>(smaller(kUpRows, count - first), [&](auto tile) {
      with_stored(up, [&](auto values) {
        up_tile<decltype(tile)::value>(values, up.rank, narrow, stride, rows + first, first_row, sums);
      });
    });
  }
}

}  // namespace octavo::OCTAVO_ISA
