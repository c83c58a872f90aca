// AVX2, whose integer products go through 16 bits.
#pragma once

#include "kernels/vector/ymm.h"

namespace octavo::OCTAVO_ISA {

OCTAVO_INLINE __m256i widen_pairs(__m256i halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

// Left to itself, GCC would gather all products first and spill them, or copy the sums from register to register.
template <int kLaneBits>
OCTAVO_INLINE Words accumulate(Words sums, __m256i products) {
#if defined(__GNUC__)
  __m256i raw = sums.raw;
  if constexpr (kLaneBits == 16) __asm__("vpaddw %1, %0, %0" : "+x"(raw) : "x"(products));
  if constexpr (kLaneBits == 32) __asm__("vpaddd %1, %0, %0" : "+x"(raw) : "x"(products));
  return {raw};
#else
  return {kLaneBits == 16 ? _mm256_add_epi16(sums.raw, products) : _mm256_add_epi32(sums.raw, products)};
#endif
}

OCTAVO_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return accumulate<32>(sums, _mm256_madd_epi16(a.raw, b.raw));
}

// The sums wrap around in 16 bits, so only their last values must fit. Those do for a unit of codes within 16 of their
// zero point, and for half a unit within 32: 16 * 16 * 127 = 32,512.
template <int kBits>
struct Dot {
  static constexpr int kOrigin = 0;
  static constexpr bool kHasShortSums = true;
  using Codes = Words;

  static OCTAVO_INLINE Codes prepare(Words codes) { return codes; }
  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
    return accumulate<16>(sums, _mm256_maddubs_epi16(codes.raw, activations.raw));
  }
  static OCTAVO_INLINE Words first(Codes codes, Words activations) {
    return {_mm256_maddubs_epi16(codes.raw, activations.raw)};
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats({widen_pairs(sums.raw)}); }

  // A byte for each lane, in both halves of its word.
  template <bool kIsSigned>
  static OCTAVO_INLINE Words load_factors(const void* source) {
    const __m128i twice = _mm_unpacklo_epi8(load_bytes(source), load_bytes(source));
    return {kIsSigned ? _mm256_cvtepi8_epi16(twice) : _mm256_cvtepu8_epi16(twice)};
  }
  static OCTAVO_INLINE Floats end(Words sums, Words factors) {
    return to_floats({_mm256_madd_epi16(sums.raw, factors.raw)});
  }
};

// vpmaddubsw saturates the sum of two products to 16 bits. Codes of up to 7 bits cannot reach that.
template <>
struct Dot<7> : Dot<4> {
  static constexpr bool kHasShortSums = false;

  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
    return accumulate<32>(sums, widen_pairs(_mm256_maddubs_epi16(codes.raw, activations.raw)));
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats(sums); }
};

// Unsigned bytes would saturate. So the codes are centred, and their signs moved onto the activations:
// 2 * 128 * 127 = 32,512.
template <>
struct Dot<8> : Dot<7> {
  static constexpr int kOrigin = 128;
  struct Codes {
    __m256i centred, magnitudes;
  };

  static OCTAVO_INLINE Codes prepare(Words codes) {
    const __m256i centred = _mm256_xor_si256(codes.raw, _mm256_set1_epi8(-128));
    return {centred, _mm256_abs_epi8(centred)};
  }
  static OCTAVO_INLINE Words add(Words sums, const Codes& codes, Words activations) {
    return Dot<7>::add(sums, {codes.magnitudes}, {_mm256_sign_epi8(activations.raw, codes.centred)});
  }
};

}  // namespace octavo::OCTAVO_ISA
