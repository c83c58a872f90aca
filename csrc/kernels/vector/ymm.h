// AVX2 with FMA and F16C, but for the integer products: 16 registers of 8 floats. portable.h says what each function
// means.
#pragma once

#include <immintrin.h>

#include "kernels/vector/base.h"

namespace octavo::OCTAVO_ISA {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

struct Floats {
  __m256 raw;
};

OCTAVO_INLINE void prefetch(const void* address) { _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0); }
OCTAVO_INLINE __m256i load_bits(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }

OCTAVO_INLINE Floats splat(float value) { return {_mm256_set1_ps(value)}; }
OCTAVO_INLINE Floats load(const float* source) { return {_mm256_loadu_ps(source)}; }
OCTAVO_INLINE void store(float* target, Floats a) { _mm256_storeu_ps(target, a.raw); }

OCTAVO_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)}; }
OCTAVO_INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.raw, b.raw)}; }
OCTAVO_INLINE Floats round_to_even(Floats a) { return {_mm256_round_ps(a.raw, _MM_FROUND_NO_EXC)}; }
OCTAVO_INLINE Floats power_of_two(Floats whole) {
  const __m256i biased = _mm256_add_epi32(_mm256_cvtps_epi32(whole.raw), _mm256_set1_epi32(127));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(biased, 23))};
}

OCTAVO_INLINE float sum_lanes(Floats a) {
  __m128 half = _mm_add_ps(_mm256_castps256_ps128(a.raw), _mm256_extractf128_ps(a.raw, 1));
  half = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}
OCTAVO_INLINE float max_lane(Floats a) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(a.raw), _mm256_extractf128_ps(a.raw, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}
OCTAVO_INLINE unsigned lanes_at_least(Floats a, Floats b) {
  return unsigned(_mm256_movemask_ps(_mm256_cmp_ps(a.raw, b.raw, _CMP_GE_OQ)));
}

OCTAVO_INLINE Floats load_float16(const void* source) {
  return {_mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(source)))};
}
OCTAVO_INLINE void store_float16(void* target, Floats a) {
  _mm_storeu_si128(static_cast<__m128i*>(target), _mm256_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}
OCTAVO_INLINE Floats load_first_bfloat16(const void* pairs) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(load_bits(pairs), 16))};
}
OCTAVO_INLINE Floats load_second_bfloat16(const void* pairs) {
  return {_mm256_castsi256_ps(_mm256_and_si256(load_bits(pairs), _mm256_set1_epi32(~0xffff)))};
}

OCTAVO_INLINE __m128i load_bytes(const void* source) { return _mm_loadl_epi64(static_cast<const __m128i*>(source)); }
OCTAVO_INLINE Floats load_bfloat16(const void* source) {
  const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(source)));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(wide, 16))};
}
OCTAVO_INLINE Floats load_int8(const void* source) {
  return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_bytes(source)))};
}
OCTAVO_INLINE Floats load_uint8(const void* source) {
  return {_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_bytes(source)))};
}
OCTAVO_INLINE Floats load_e4m3(const void* source) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_bytes(source)), 7);
  return {_mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(~0x4000)))};
}
OCTAVO_INLINE Floats load_e5m2(const void* source) {
  return {_mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), load_bytes(source)))};
}
OCTAVO_INLINE void store_int8(void* target, Floats whole) {
  const __m256i words = _mm256_cvtps_epi32(whole.raw);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storel_epi64(static_cast<__m128i*>(target), _mm_packs_epi16(halves, halves));
}

struct Words {
  __m256i raw;
};

OCTAVO_INLINE Words load_words(const void* source) { return {load_bits(source)}; }
OCTAVO_INLINE void store_words(void* target, Words a) { _mm256_storeu_si256(static_cast<__m256i*>(target), a.raw); }
OCTAVO_INLINE Words splat_word(uint32_t word) { return {_mm256_set1_epi32(int(word))}; }
OCTAVO_INLINE Words operator&(Words a, Words b) { return {_mm256_and_si256(a.raw, b.raw)}; }
OCTAVO_INLINE Words operator|(Words a, Words b) { return {_mm256_or_si256(a.raw, b.raw)}; }
OCTAVO_INLINE Words operator<<(Words a, int bits) { return {_mm256_slli_epi32(a.raw, bits)}; }
OCTAVO_INLINE Words operator>>(Words a, int bits) { return {_mm256_srli_epi32(a.raw, bits)}; }
OCTAVO_INLINE Words look_up(const uint8_t* table, Words indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), indices.raw)};
}
OCTAVO_INLINE Words widen_bytes(const void* source) { return {_mm256_cvtepu8_epi32(load_bytes(source))}; }
OCTAVO_INLINE Floats as_floats(Words a) { return {_mm256_castsi256_ps(a.raw)}; }
OCTAVO_INLINE Words gather(const uint32_t* table, Words indices) {
  return {_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), indices.raw, 4)};
}

struct HalfTable {
  const int* entries;

  OCTAVO_INLINE explicit HalfTable(const void* source) : entries(static_cast<const int*>(source)) {}
  OCTAVO_INLINE Words look_up(Words indices) const {
    const __m256i first = _mm256_i32gather_epi32(entries, (indices & splat_word(0xffff)).raw, 2);
    const __m256i second = _mm256_i32gather_epi32(entries, (indices >> 16).raw, 2);
    return {_mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xaa)};
  }
};

OCTAVO_INLINE Words as_words(Floats a) { return {_mm256_castps_si256(a.raw)}; }
OCTAVO_INLINE Floats to_floats(Words a) { return {_mm256_cvtepi32_ps(a.raw)}; }
OCTAVO_INLINE Words to_words(Floats a) { return {_mm256_cvtps_epi32(a.raw)}; }
template <int kFirst>
OCTAVO_INLINE Floats alternate_lanes(Floats a, Floats b) {
  const __m256 by_half = _mm256_shuffle_ps(a.raw, b.raw, kFirst == 0 ? 0x88 : 0xdd);
  return {_mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(by_half), 0xd8))};
}
OCTAVO_INLINE void store_int16(void* target, Floats a) {
  const __m256i words = _mm256_cvtps_epi32(a.raw);
  _mm_storeu_si128(static_cast<__m128i*>(target),
                   _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

}  // namespace octavo::OCTAVO_ISA
