// NEON with the int8 matrix product, which multiplies two rows by two outputs at twice the rate of the dot product.
#pragma once

#include "kernels/vector/neon.h"

#define OCTAVO_MULTIPLIES_ROW_PAIRS

namespace octavo::OCTAVO_ISA {

// Two quartets of signed codes become eight codes for each output: of the lanes 0 to 3, and of the lanes 4 to 7.
OCTAVO_INLINE void join_quartets(Words& first, Words& second) {
  const Words lower{vzip1q_u32(first.low, second.low), vzip2q_u32(first.low, second.low)};
  second = {vzip1q_u32(first.high, second.high), vzip2q_u32(first.high, second.high)};
  first = lower;
}

// The sums of two rows for kLanes outputs. A register has two outputs of the first row, and then of the second.
struct RowPair {
  int32x4_t sums[4];

  OCTAVO_INLINE void begin(uint32_t first, uint32_t second) {
    OCTAVO_UNROLL for (int32x4_t& sum : sums) sum = vcombine_s32(vdup_n_s32(int(first)), vdup_n_s32(int(second)));
  }
  // Takes joined quartets, and eight activations of each row.
  OCTAVO_INLINE void add(Words lower, Words upper, const void* first, const void* second) {
    const int8x16_t rows =
        vcombine_s8(vld1_s8(static_cast<const int8_t*>(first)), vld1_s8(static_cast<const int8_t*>(second)));
    const uint32x4_t codes[4] = {lower.low, lower.high, upper.low, upper.high};
    OCTAVO_UNROLL for (int i = 0; i < 4; ++i) sums[i] = vmmlaq_s32(sums[i], rows, vreinterpretq_s8_u32(codes[i]));
  }
  OCTAVO_INLINE Words row(int which) const {
    const auto halves = [&](int i) {
      const int64x2_t left = vreinterpretq_s64_s32(sums[i]), right = vreinterpretq_s64_s32(sums[i + 1]);
      return vreinterpretq_u32_s64(which == 0 ? vzip1q_s64(left, right) : vzip2q_s64(left, right));
    };
    return {halves(0), halves(2)};
  }
};

}  // namespace octavo::OCTAVO_ISA
