// GGUF's Q4_K and Q6_K, whose scales have two levels: a byte for each group, and a float for each superblock.
//
// In Q4_K a weight is code * scale * d + minimum * e, and a group is a unit. The activations have one scale in a
// superblock too, so floats are touched only once there. Q6_K has no minimums, and a group is half a unit.
#pragma once

#include "kernels/groups.h"
#include "kernels/rounding.h"

namespace octavo::OCTAVO_ISA {

// Reads a superblock's numbers from the planes, for kLanes outputs.
template <Scaling kScaling>
class StoredSuperblock {
 public:
  static constexpr int kGroups = kSuperblockUnits * parts_of(kScaling);
  static constexpr bool kHasMinimums = kScaling == Scaling::kSuperblocks;

  OCTAVO_INLINE StoredSuperblock(const PanelLayout& layout, const uint8_t* panel, size_t index) {
    OCTAVO_UNROLL for (int plane = 0; plane < (kHasMinimums ? 4 : 2); ++plane) {
      planes_[plane] = panel + layout.planes[plane].start + index * (plane % 2 ? 2 : kGroups) * kPanelWidth;
    }
  }

  // Q4_K's are words, and Q6_K's are floats. For short sums, both are words with the scale in each half: the
  // multiplication that widens the sums applies it.
  template <typename Step = Dot<kHasMinimums ? 4 : 6>>
  OCTAVO_INLINE Floats scale(size_t group, size_t output) const {
    const uint8_t* bytes = planes_[0] + group * kPanelWidth + output;
    if constexpr (Step::kHasShortSums) {
      return as_floats(Step::template load_factors<!kHasMinimums>(bytes));
    } else {
      return kHasMinimums ? as_floats(widen_bytes(bytes)) : load_int8(bytes);
    }
  }
  // Of two units.
  OCTAVO_INLINE Words minimums(int pair, size_t output) const {
    const uint8_t* bytes = planes_[2] + 2 * pair * kPanelWidth + output;
    return widen_bytes(bytes) | widen_bytes(bytes + kPanelWidth) << 16;
  }
  OCTAVO_INLINE Floats of_scales(size_t output) const { return load_float16(planes_[1] + 2 * output); }
  OCTAVO_INLINE Floats of_minimums(size_t output) const { return load_float16(planes_[3] + 2 * output); }

 private:
  const uint8_t* planes_[4] = {};
};

// The same numbers, decoded once for several tiles.
class Superblock {
 public:
  template <typename Stored>
  OCTAVO_INLINE void decode(const Stored& stored) {
    OCTAVO_UNROLL for (int output = 0; output < kPanelWidth; output += kLanes) {
      store(of_scales_ + output, stored.of_scales(output));
      OCTAVO_UNROLL for (int group = 0; group < Stored::kGroups; ++group) {
        store(scales_[group] + output, stored.scale(group, output));
      }
      if constexpr (!Stored::kHasMinimums) continue;
      store(of_minimums_ + output, stored.of_minimums(output));
      OCTAVO_UNROLL for (int pair = 0; pair < kSuperblockUnits / 2; ++pair) {
        store_words(minimums_[pair] + output, stored.minimums(pair, output));
      }
    }
  }

  OCTAVO_INLINE Floats scale(size_t group, size_t output) const { return load(scales_[group] + output); }
  OCTAVO_INLINE Words minimums(int pair, size_t output) const { return load_words(minimums_[pair] + output); }
  OCTAVO_INLINE Floats of_scales(size_t output) const { return load(of_scales_ + output); }
  OCTAVO_INLINE Floats of_minimums(size_t output) const { return load(of_minimums_ + output); }

 private:
  float scales_[kSuperblock / kSmallestGroup][kPanelWidth];
  uint32_t minimums_[kSuperblockUnits / 2][kPanelWidth];
  float of_scales_[kPanelWidth], of_minimums_[kPanelWidth];
};

// Adds a `Dot`'s sums, which must fit int16, times a byte for each lane. NEON overloads it with a cheaper instruction.
template <typename Vector>
OCTAVO_INLINE Vector add_scaled_dots(Vector sums, Vector dots, Vector factors) {
  return add_pair_products(sums, dots, factors);
}

template <typename Step>
OCTAVO_INLINE Floats scale_half_unit(Words dots, Floats scales) {
  if constexpr (Step::kHasShortSums) {
    return Step::end(dots, as_words(scales));
  } else {
    return to_floats(dots) * scales;
  }
}

// Adds a superblock's minimums, each times the sum of its unit's activations.
template <typename Block, int kRows, int kVectors>
OCTAVO_INLINE void sum_minimums(const Block& block, size_t output, const RoundedSlice* rows, size_t first_unit,
                                Words (&sums)[kRows][kVectors]) {
  OCTAVO_UNROLL for (int pair = 0; pair < kSuperblockUnits / 2; ++pair) {
    Words minimums[kVectors];
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) minimums[v] = block.minimums(pair, output + v * kLanes);
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      const Words unit_sums = splat_word((rows[row].unit_sums + first_unit / 2)[pair]);
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = add_pair_products(pair == 0 ? splat_word(0) : sums[row][v], minimums[v], unit_sums);
      }
    }
  }
}

// One row's product with a superblock of Q4_K, but for the activations' scale.
OCTAVO_INLINE Floats finish_superblock(Words sums, Floats of_scales, Words minimums, Floats of_minimums) {
  return multiply_add(to_floats(minimums), of_minimums, to_floats(sums) * of_scales);
}

}  // namespace octavo::OCTAVO_ISA
