// Winograd's inner product, for 4-bit codes on AMD's cores. Those have four vector pipes, of which only two multiply.
//
//   (w + b) . (v + a) = w . a + v . b + w . v + a . b
//
// So two additions and one product do the work of two products. The last terms are known beforehand: one for each
// output, and one for each row. All of it is exact, so the bits are those of the plain product.
#pragma once

#include "kernels/unit_sums.h"

namespace octavo::OCTAVO_ISA {

// A unit is its biased quartets, and then w . v.
struct WinogradCodes {
  static constexpr int kBits = 4, kUnitBytes = (kQuartets + 1) * kWordBytes;
};

#ifdef OCTAVO_HAS_WINOGRAD
// The quartets q and q + 4 make a pair. Half of them stay plain, which keeps both kinds of pipe about as busy.
constexpr int kWinogradPairs = 2, kPartner = kQuartets / 2;
// These make w + b an unsigned byte, and v + a a signed one.
constexpr int kFirstBias = kLargestActivation<4>, kSecondBias = -8;
static_assert(15 + kFirstBias + kLargestActivation<4> <= 255 && 15 + kSecondBias + kLargestActivation<4> <= 127);

OCTAVO_INLINE Words splat_byte(int byte) { return splat_word(uint8_t(byte) * 0x01010101u); }

OCTAVO_INLINE void store_unit(WinogradCodes, Words (&quartets)[kQuartets], uint8_t* unit) {
  Words products = splat_word(0);
  OCTAVO_UNROLL for (int q = 0; q < kWinogradPairs; ++q) {
    quartets[q] = add_bytes(quartets[q], splat_byte(kFirstBias));
    quartets[q + kPartner] = add_bytes(quartets[q + kPartner], splat_byte(kSecondBias));
    products = Dot<4>::add(products, quartets[q], quartets[q + kPartner]);
  }
  store_unit(ByteCodes<4>{}, quartets, unit);
  store_words(unit + kQuartets * kWordBytes, products);
}

// Takes a . b, and the biases' products, off each unit's start. A unit's two vectors of codes are a and b.
inline void write_winograd_starts(const Floats* codes, RoundedSlice& slice) {
  static_assert(kUnitVectors == 2 && kSliceUnits == kLanes && kWinogradPairs == 2);
  constexpr float kIsPaired[kLanes] = {1, 1, 1, 1, 1, 1, 1, 1};
  Floats terms[kSliceUnits];
  OCTAVO_UNROLL for (int unit = 0; unit < kSliceUnits; ++unit) {
    const Floats a = codes[2 * unit], b = codes[2 * unit + 1];
    terms[unit] = multiply_add(b + splat(kFirstBias), a, b * splat(kSecondBias)) * load(kIsPaired);
  }
  store_words(slice.starts + kSliceUnits, load_words(slice.starts) - to_words(sum_each(terms)));
}

// Registers: 4 of codes, 2 of activations and 2 of their sums, and 4 for each row.
template <Scaling kScaling, int kFetches, int kRows>
OCTAVO_INLINE void sum_part(WinogradCodes, const uint8_t* codes, const uint8_t* /*table*/, const RoundedSlice* rows,
                            size_t unit, int /*part*/, Prefetch& ahead, Words (&dots)[kRows][2]) {
  const auto read = [&](int quartet, int v) { return load_words(codes + quartet * kWordBytes + v * sizeof(Words)); };
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    const Words start = splat_word(rows[row].starts[kSliceUnits + unit]);
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) dots[row][v] = start - read(kQuartets, v);
  }
  OCTAVO_UNROLL for (int q = 0; q < kWinogradPairs; ++q) {
    // These come first, while the registers still hold the starts.
    OCTAVO_UNROLL for (int plain = q + kWinogradPairs; plain < kQuartets; plain += kPartner) {
      OCTAVO_FORGET_MEMORY;
      fetch_for<kFetches>(plain, ahead);
      const Words own[2] = {read(plain, 0), read(plain, 1)};
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
        const Words activations = splat_word(rows[row].quartets[unit][plain]);
        OCTAVO_UNROLL for (int v = 0; v < 2; ++v) dots[row][v] = Dot<4>::add(dots[row][v], own[v], activations);
      }
    }
    OCTAVO_FORGET_MEMORY;
    fetch_for<kFetches>(q, ahead);
    fetch_for<kFetches>(q + kPartner, ahead);
    const Words w[2] = {read(q, 0), read(q, 1)}, partners[2] = {read(q + kPartner, 0), read(q + kPartner, 1)};
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      const Words a = splat_word(rows[row].quartets[unit][q]), b = splat_word(rows[row].quartets[unit][q + kPartner]);
      OCTAVO_UNROLL for (int v = 0; v < 2; ++v) {
        dots[row][v] = Dot<4>::add(dots[row][v], add_bytes(w[v], b), add_bytes(partners[v], a));
      }
    }
  }
}
#endif

}  // namespace octavo::OCTAVO_ISA
