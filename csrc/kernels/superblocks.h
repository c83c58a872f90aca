// GGUF's Q4_K. A weight is code * scale * d + minimum * e, with bytes for the scale and the minimum of each unit, and
// floats for the d and e of each superblock. The activations have one scale there too, so floats are touched only once
// in a superblock.
#pragma once

#include "kernels/groups.h"
#include "kernels/rounding.h"

namespace octavo::OCTAVO_ISA {

struct Superblock {
  // Floats. For short sums, words with the scale in both halves: the multiplication that widens the sums applies it.
  float scales[kSuperblockUnits][kPanelWidth];
  // Of two units.
  uint32_t minimums[kSuperblockUnits / 2][kPanelWidth];
  float of_scales[kPanelWidth], of_minimums[kPanelWidth];
};

OCTAVO_INLINE void decode_superblock(const PanelLayout& layout, const uint8_t* panel, size_t index, Superblock& block) {
  const auto column = [&](int plane, int bytes) {
    return panel + layout.planes[plane].start + index * bytes * kPanelWidth;
  };
  const uint8_t *scales = column(0, kSuperblockUnits), *of_scales = column(1, 2);
  const uint8_t *minimums = column(2, kSuperblockUnits), *of_minimums = column(3, 2);
  OCTAVO_UNROLL for (int output = 0; output < kPanelWidth; output += kLanes) {
    store(block.of_scales + output, load_float16(of_scales + 2 * output));
    store(block.of_minimums + output, load_float16(of_minimums + 2 * output));
    OCTAVO_UNROLL for (int unit = 0; unit < kSuperblockUnits; ++unit) {
      const int at = unit * kPanelWidth + output;
      const Words scale = widen_bytes(scales + at);
      store(block.scales[unit] + output, Dot<4>::kHasShortSums ? as_floats(scale | scale << 16) : to_floats(scale));
      if (unit % 2) continue;
      store_words(block.minimums[unit / 2] + output,
                  widen_bytes(minimums + at) | widen_bytes(minimums + at + kPanelWidth) << 16);
    }
  }
}

// Adds one unit's sums to those of its superblock, which are integers in a float's place if the unit's are short.
OCTAVO_INLINE Floats add_scaled_unit(Floats sums, Words dots, Floats scales) {
  if constexpr (Dot<4>::kHasShortSums) return as_floats(add_pair_products(as_words(sums), dots, as_words(scales)));
  return multiply_add(to_floats(dots), scales, sums);
}

// Adds a superblock's minimums, each times the sum of its unit's activations.
template <int kRows, int kVectors>
OCTAVO_INLINE void sum_minimums(const Superblock& block, int output, const RoundedSlice* rows, int first_unit,
                                Words (&sums)[kRows][kVectors]) {
  OCTAVO_UNROLL for (int pair = 0; pair < kSuperblockUnits / 2; ++pair) {
    Words minimums[kVectors];
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) minimums[v] =
        load_words(block.minimums[pair] + output + v * kLanes);
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      const Words unit_sums = splat_word((rows[row].unit_sums + first_unit / 2)[pair]);
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = add_pair_products(pair == 0 ? splat_word(0) : sums[row][v], minimums[v], unit_sums);
      }
    }
  }
}

// One row's product with a superblock, but for the activations' scale.
OCTAVO_INLINE Floats finish_superblock(const Superblock& block, int output, Floats sums, Words minimums) {
  if constexpr (Dot<4>::kHasShortSums) sums = to_floats(as_words(sums));
  return multiply_add(to_floats(minimums), load(block.of_minimums + output), sums * load(block.of_scales + output));
}

}  // namespace octavo::OCTAVO_ISA
