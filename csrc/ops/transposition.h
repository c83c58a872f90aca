// Turns a panel's rows into columns. It uses only what every CPU of its architecture has.
#pragma once

#include <array>
#include <cstring>

#include "kernels/panels.h"

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#elif defined(__AARCH64EL__) || defined(_M_ARM64)
#include <arm_neon.h>
#endif

namespace octavo {

// Where the bytes of each of a panel's outputs start.
using PanelRows = std::array<const uint8_t*, kPanelWidth>;

constexpr int kStripBytes = 16;

// `zip` alternates the elements of two strips.
#if defined(__SSE2__) || defined(_M_X64)
using Strip = __m128i;

template <int kBytes>
void zip(Strip a, Strip b, Strip* both) {
  both[0] = kBytes == 1 ? _mm_unpacklo_epi8(a, b) : kBytes == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
  both[1] = kBytes == 1 ? _mm_unpackhi_epi8(a, b) : kBytes == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
}
#elif defined(__AARCH64EL__) || defined(_M_ARM64)
using Strip = uint8x16_t;

template <int kBytes>
void zip(Strip a, Strip b, Strip* both) {
  if constexpr (kBytes == 1) {
    both[0] = vzip1q_u8(a, b);
    both[1] = vzip2q_u8(a, b);
  } else if constexpr (kBytes == 2) {
    both[0] = vreinterpretq_u8_u16(vzip1q_u16(vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b)));
    both[1] = vreinterpretq_u8_u16(vzip2q_u16(vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b)));
  } else {
    both[0] = vreinterpretq_u8_u32(vzip1q_u32(vreinterpretq_u32_u8(a), vreinterpretq_u32_u8(b)));
    both[1] = vreinterpretq_u8_u32(vzip2q_u32(vreinterpretq_u32_u8(a), vreinterpretq_u32_u8(b)));
  }
}
#else
using Strip = std::array<uint8_t, kStripBytes>;

template <int kBytes>
void zip(Strip a, Strip b, Strip* both) {
  for (int i = 0; i < 2 * kStripBytes; ++i) {
    both[i / kStripBytes][i % kStripBytes] = (i / kBytes % 2 ? b : a)[i / (2 * kBytes) * kBytes + i % kBytes];
  }
}
#endif

// A strip of each of as many rows as a strip has elements -> their part of [element][output]
template <int kBytes>
inline void transpose_square(const uint8_t* const* rows, ptrdiff_t offset, uint8_t* target) {
  constexpr int kSide = kStripBytes / kBytes;
  Strip strips[kSide], zipped[kSide];
  for (int i = 0; i < kSide; ++i) std::memcpy(&strips[i], rows[i] + offset, kStripBytes);
  for (int run = 1; run < kSide; run *= 2) {
    for (int i = 0; i < kSide / 2; ++i) zip<kBytes>(strips[i], strips[i + kSide / 2], zipped + 2 * i);
    for (int i = 0; i < kSide; ++i) strips[i] = zipped[i];
  }
  for (int i = 0; i < kSide; ++i) std::memcpy(target + i * kPanelWidth * kBytes, &strips[i], kStripBytes);
}

}  // namespace octavo
