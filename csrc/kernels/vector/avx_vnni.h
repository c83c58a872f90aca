// AVX2 with AVX-VNNI, as on Intel's desktops and laptops since Alder Lake.
#pragma once

#include "kernels/vector/ymm.h"

namespace octavo::OCTAVO_ISA {

OCTAVO_INLINE Words add_pair_products(Words sums, Words a, Words b) {
#if defined(__GNUC__) && !defined(__clang__)
  // GCC copies the sums before and after the intrinsic, and then runs out of registers.
  __m256i raw = sums.raw;
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  return {raw};
#else
  return {_mm256_dpwssd_avx_epi32(sums.raw, a.raw, b.raw)};
#endif
}

// VNNI adds in 32 bits, so nothing saturates.
template <int kBits>
struct Dot {
  static constexpr int kOrigin = 0;
  static constexpr bool kHasShortSums = false;
  using Codes = Words;

  static OCTAVO_INLINE Codes prepare(Words codes) { return codes; }
  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
#if defined(__GNUC__) && !defined(__clang__)
    __m256i raw = sums.raw;
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(raw) : "x"(codes.raw), "x"(activations.raw));
    return {raw};
#else
    return {_mm256_dpbusd_avx_epi32(sums.raw, codes.raw, activations.raw)};
#endif
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats(sums); }
};

}  // namespace octavo::OCTAVO_ISA
