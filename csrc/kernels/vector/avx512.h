// AVX-512 F, BW, DQ, VL and VNNI: 32 registers of 16 floats. portable.h says what each function means.
#pragma once

// GCC 12 warns of the undefined vectors in its own header.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "kernels/vector/base.h"

namespace octavo::OCTAVO_ISA {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;

struct Floats {
  __m512 raw;
};

OCTAVO_INLINE void prefetch(const void* address) { _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0); }

OCTAVO_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
OCTAVO_INLINE Floats load(const float* source) { return {_mm512_loadu_ps(source)}; }
OCTAVO_INLINE void store(float* target, Floats a) { _mm512_storeu_ps(target, a.raw); }

OCTAVO_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
OCTAVO_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats round_to_even(Floats a) { return {_mm512_roundscale_ps(a.raw, _MM_FROUND_NO_EXC)}; }
OCTAVO_INLINE Floats power_of_two(Floats whole) {
  const __m512i biased = _mm512_add_epi32(_mm512_cvtps_epi32(whole.raw), _mm512_set1_epi32(127));
  return {_mm512_castsi512_ps(_mm512_slli_epi32(biased, 23))};
}

OCTAVO_INLINE float sum_lanes(Floats a) { return _mm512_reduce_add_ps(a.raw); }
OCTAVO_INLINE float max_lane(Floats a) { return _mm512_reduce_max_ps(a.raw); }
OCTAVO_INLINE unsigned lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GE_OQ); }

OCTAVO_INLINE Floats load_float16(const void* source) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(source)))};
}
OCTAVO_INLINE void store_float16(void* target, Floats a) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), _mm512_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}
OCTAVO_INLINE Floats load_first_bfloat16(const void* pairs) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_loadu_si512(pairs), 16))};
}
OCTAVO_INLINE Floats load_second_bfloat16(const void* pairs) {
  return {_mm512_castsi512_ps(_mm512_and_si512(_mm512_loadu_si512(pairs), _mm512_set1_epi32(~0xffff)))};
}

OCTAVO_INLINE __m128i load_bytes(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
OCTAVO_INLINE Floats load_bfloat16(const void* source) {
  const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(source)));
  return {_mm512_castsi512_ps(_mm512_slli_epi32(wide, 16))};
}
OCTAVO_INLINE Floats load_int8(const void* source) {
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes(source)))};
}
OCTAVO_INLINE Floats load_uint8(const void* source) {
  return {_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(load_bytes(source)))};
}
OCTAVO_INLINE Floats load_e4m3(const void* source) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_bytes(source)), 7);
  return {_mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(~0x4000)))};
}
OCTAVO_INLINE Floats load_e5m2(const void* source) {
  return {_mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(load_bytes(source)), 8))};
}
OCTAVO_INLINE void store_int8(void* target, Floats whole) {
  _mm_storeu_si128(static_cast<__m128i*>(target), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(whole.raw)));
}

struct Words {
  __m512i raw;
};

OCTAVO_INLINE Words load_words(const void* source) { return {_mm512_loadu_si512(source)}; }
OCTAVO_INLINE void store_words(void* target, Words a) { _mm512_storeu_si512(target, a.raw); }
OCTAVO_INLINE Words splat_word(uint32_t word) { return {_mm512_set1_epi32(int(word))}; }
OCTAVO_INLINE Words operator&(Words a, Words b) { return {_mm512_and_si512(a.raw, b.raw)}; }
OCTAVO_INLINE Words operator|(Words a, Words b) { return {_mm512_or_si512(a.raw, b.raw)}; }
OCTAVO_INLINE Words operator<<(Words a, int bits) { return {_mm512_slli_epi32(a.raw, bits)}; }
OCTAVO_INLINE Words operator>>(Words a, int bits) { return {_mm512_srli_epi32(a.raw, bits)}; }
OCTAVO_INLINE Words look_up(const uint8_t* table, Words indices) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_bytes(table)), indices.raw)};
}
OCTAVO_INLINE Words widen_bytes(const void* source) { return {_mm512_cvtepu8_epi32(load_bytes(source))}; }
OCTAVO_INLINE Floats as_floats(Words a) { return {_mm512_castsi512_ps(a.raw)}; }
OCTAVO_INLINE Words gather(const uint32_t* table, Words indices) {
  return {_mm512_i32gather_epi32(indices.raw, table, 4)};
}

// It takes half of the registers, and is several times as fast as a gather.
struct HalfTable {
  __m512i parts[16];

  OCTAVO_INLINE explicit HalfTable(const void* source) {
    OCTAVO_UNROLL for (int i = 0; i < 16; ++i) parts[i] = _mm512_loadu_si512(static_cast<const __m512i*>(source) + i);
  }
  OCTAVO_INLINE Words look_up(Words indices) const {
    const __mmask32 is_odd = _mm512_test_epi16_mask(indices.raw, _mm512_set1_epi16(64));
    const __mmask32 is_even = _mm512_testn_epi16_mask(indices.raw, _mm512_set1_epi16(64));
    __m512i found[4];
    OCTAVO_UNROLL for (int i = 0; i < 4; ++i) {
      // A permutation reaches 64 entries, and leaves the indices that it skips for the next one.
      found[i] = _mm512_mask2_permutex2var_epi16(parts[4 * i], indices.raw, is_even, parts[4 * i + 1]);
      found[i] = _mm512_mask2_permutex2var_epi16(parts[4 * i + 2], found[i], is_odd, parts[4 * i + 3]);
    }
    const __mmask32 has_128 = _mm512_test_epi16_mask(indices.raw, _mm512_set1_epi16(128));
    return {_mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices.raw, _mm512_set1_epi16(256)),
                                    _mm512_mask_blend_epi16(has_128, found[0], found[1]),
                                    _mm512_mask_blend_epi16(has_128, found[2], found[3]))};
  }
};

OCTAVO_INLINE Words as_words(Floats a) { return {_mm512_castps_si512(a.raw)}; }
OCTAVO_INLINE Floats to_floats(Words a) { return {_mm512_cvtepi32_ps(a.raw)}; }
OCTAVO_INLINE Words to_words(Floats a) { return {_mm512_cvtps_epi32(a.raw)}; }
template <int kFirst>
OCTAVO_INLINE Floats alternate_lanes(Floats a, Floats b) {
  const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  return {_mm512_permutex2var_ps(a.raw, _mm512_add_epi32(even, _mm512_set1_epi32(kFirst)), b.raw)};
}
OCTAVO_INLINE void store_int16(void* target, Floats a) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a.raw)));
}
OCTAVO_INLINE Words add_pair_products(Words sums, Words a, Words b) {
#if defined(__GNUC__) && !defined(__clang__)
  // GCC copies the sums before and after the intrinsic, and then runs out of registers.
  __m512i raw = sums.raw;
  __asm__("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return {raw};
#else
  return {_mm512_dpwssd_epi32(sums.raw, a.raw, b.raw)};
#endif
}

// For winograd.h.
#define OCTAVO_HAS_WINOGRAD
OCTAVO_INLINE Words add_bytes(Words a, Words b) { return {_mm512_add_epi8(a.raw, b.raw)}; }
OCTAVO_INLINE Words operator-(Words a, Words b) { return {_mm512_sub_epi32(a.raw, b.raw)}; }

// VNNI adds in 32 bits, so nothing saturates.
template <int kBits>
struct Dot {
  static constexpr int kOrigin = 0;
  static constexpr bool kHasShortSums = false;
  using Codes = Words;

  static OCTAVO_INLINE Codes prepare(Words codes) { return codes; }
  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
#if defined(__GNUC__) && !defined(__clang__)
    __m512i raw = sums.raw;
    __asm__("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(codes.raw), "v"(activations.raw));
    return {raw};
#else
    return {_mm512_dpbusd_epi32(sums.raw, codes.raw, activations.raw)};
#endif
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats(sums); }
};

}  // namespace octavo::OCTAVO_ISA
