// The integer sums of one unit, or of half of one, for a tile's rows and its vectors of outputs.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/rounding.h"

namespace octavo::OCTAVO_ISA {

// Spreads a unit's prefetches over its quartets.
template <int kFetches>
OCTAVO_INLINE void fetch_for(int quartet, Prefetch& ahead) {
  OCTAVO_UNROLL for (int i = quartet * kFetches / kQuartets; i < (quartet + 1) * kFetches / kQuartets; ++i)
      ahead.next();
}

template <Scaling kScaling, int kFetches, typename Codes, int kRows, int kVectors>
OCTAVO_INLINE void sum_part(Codes, const uint8_t* codes, const uint8_t* table, const RoundedSlice* rows, size_t unit,
                            int part, Prefetch& ahead, Words (&dots)[kRows][kVectors]) {
  using Step = Dot<Codes::kBits>;
  constexpr int kParts = parts_of(kScaling);
  // The zero point of superblocks is 0.
  constexpr bool kSkipsStart = kScaling == Scaling::kSuperblocks && Step::kHasShortSums;
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    const Words start = splat_word(kScaling == Scaling::kSuperblocks ? 0 : rows[row].starts[unit * kParts + part]);
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) dots[row][v] = start;
  }
  OCTAVO_UNROLL for (int q = part * kQuartets / kParts; q < (part + 1) * kQuartets / kParts; ++q) {
    fetch_for<kFetches>(q, ahead);
    OCTAVO_UNROLL for (int v = 0; v < kVectors; v += 2) {
      const typename Step::Codes first = Step::prepare(Codes::read(codes + v * sizeof(Words), q, table));
      const typename Step::Codes second = Step::prepare(Codes::read(codes + (v + 1) * sizeof(Words), q, table));
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
        const Words activations = splat_word(rows[row].quartets[unit][q]);
        if constexpr (kSkipsStart) {
          if (q == 0) {
            dots[row][v] = Step::first(first, activations);
            dots[row][v + 1] = Step::first(second, activations);
            continue;
          }
        }
        dots[row][v] = Step::add(dots[row][v], first, activations);
        dots[row][v + 1] = Step::add(dots[row][v + 1], second, activations);
      }
    }
  }
}

// Several tiles share codes that are unpacked once. Each form of those stores a unit's quartets for kLanes outputs.
template <int kBits>
OCTAVO_INLINE void store_unit(ByteCodes<kBits>, const Words (&quartets)[kQuartets], uint8_t* unit) {
  OCTAVO_UNROLL for (int q = 0; q < kQuartets; ++q) store_words(unit + q * kWordBytes, quartets[q]);
}

#ifdef OCTAVO_MULTIPLIES_ROW_PAIRS
template <int kBits>
struct UnpackedCodes : ByteCodes<kBits> {};

template <int kBits>
OCTAVO_INLINE void store_unit(UnpackedCodes<kBits>, Words (&quartets)[kQuartets], uint8_t* unit) {
  OCTAVO_UNROLL for (Words& quartet : quartets) quartet = Dot<kBits>::prepare(quartet);
  OCTAVO_UNROLL for (int q = 0; q < kQuartets; q += 2) join_quartets(quartets[q], quartets[q + 1]);
  store_unit(ByteCodes<kBits>{}, quartets, unit);
}

template <Scaling kScaling, int kFetches, int kBits, int kRows>
OCTAVO_INLINE void sum_part(UnpackedCodes<kBits>, const uint8_t* codes, const uint8_t* /*table*/,
                            const RoundedSlice* rows, size_t unit, int part, Prefetch& ahead, Words (&dots)[kRows][2]) {
  constexpr int kParts = parts_of(kScaling);
  // An odd row is paired with itself.
  const auto next = [&](int row) -> const RoundedSlice& { return rows[smaller(row + 1, kRows - 1)]; };
  RowPair pairs[(kRows + 1) / 2][2];
  OCTAVO_UNROLL for (int row = 0; row < kRows; row += 2) {
    OCTAVO_UNROLL for (RowPair& pair : pairs[row / 2]) {
      pair.begin(rows[row].starts[unit * kParts + part], next(row).starts[unit * kParts + part]);
    }
  }
  OCTAVO_UNROLL for (int q = part * kQuartets / kParts; q < (part + 1) * kQuartets / kParts; q += 2) {
    fetch_for<kFetches>(q, ahead);
    fetch_for<kFetches>(q + 1, ahead);
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) {
      const uint8_t* words = codes + q * kWordBytes + v * sizeof(Words);
      OCTAVO_UNROLL for (int row = 0; row < kRows; row += 2) {
        pairs[row / 2][v].add(load_words(words), load_words(words + kWordBytes), rows[row].quartets[unit] + q,
                              next(row).quartets[unit] + q);
      }
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) dots[row][v] = pairs[row / 2][v].row(row % 2);
  }
}
#else
template <int kBits>
using UnpackedCodes = ByteCodes<kBits>;
#endif

}  // namespace octavo::OCTAVO_ISA
