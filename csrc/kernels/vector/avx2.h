// AVX2 with FMA and F16C: 16 registers of 8 floats. portable.h says what each function means.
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

}  // namespace octavo::OCTAVO_ISA
