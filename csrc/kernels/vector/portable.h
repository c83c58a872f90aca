// Plain C++ for any little-endian CPU, and the definition of what the other vector layers do.
#pragma once

#include "kernels/vector/base.h"

namespace octavo::OCTAVO_ISA {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

struct Floats {
  float lane[kLanes];
};

template <typename Make>
OCTAVO_INLINE Floats each_lane(const Make& make) {
  return {{make(0), make(1), make(2), make(3)}};
}
template <typename T>
OCTAVO_INLINE T element(const void* source, int index) {
  T value;
  memcpy(&value, static_cast<const uint8_t*>(source) + index * sizeof(T), sizeof(T));
  return value;
}

OCTAVO_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifndef _MSC_VER
  __builtin_prefetch(address);
#endif
}

OCTAVO_INLINE Floats splat(float value) { return {{value, value, value, value}}; }
OCTAVO_INLINE Floats load(const float* source) { return element<Floats>(source, 0); }
OCTAVO_INLINE void store(float* target, Floats a) { memcpy(target, &a, sizeof a); }

OCTAVO_INLINE Floats operator+(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] + b.lane[i]; });
}
OCTAVO_INLINE Floats operator-(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] - b.lane[i]; });
}
OCTAVO_INLINE Floats operator*(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] * b.lane[i]; });
}
OCTAVO_INLINE Floats operator/(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] / b.lane[i]; });
}
OCTAVO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
// A NaN in `b` comes through, so a clamp is written max(limit, value).
OCTAVO_INLINE Floats max(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
OCTAVO_INLINE Floats min(Floats a, Floats b) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}

// Adding this leaves a small number's whole part in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
// For magnitudes under 2^22.
OCTAVO_INLINE Floats round_to_even(Floats a) { return (a + splat(kRounder)) - splat(kRounder); }
// For whole numbers in [-127, 127]. The lowest gives zero.
OCTAVO_INLINE Floats power_of_two(Floats whole) {
  return each_lane([&](int i) { return bit_cast<float>((bit_cast<uint32_t>(whole.lane[i] + kRounder) + 127) << 23); });
}

OCTAVO_INLINE float sum_lanes(Floats a) { return (a.lane[0] + a.lane[2]) + (a.lane[1] + a.lane[3]); }
OCTAVO_INLINE float max_lane(Floats a) { return fmaxf(fmaxf(a.lane[0], a.lane[1]), fmaxf(a.lane[2], a.lane[3])); }
// A bit for each lane where a >= b.
OCTAVO_INLINE unsigned lanes_at_least(Floats a, Floats b) {
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= unsigned(a.lane[i] >= b.lane[i]) << i;
  return bits;
}

OCTAVO_INLINE float from_float16(uint16_t half) {
  // Moved into a float's fields, the number is too small by the difference of the exponent biases.
  const uint32_t magnitude = uint32_t(half & 0x7fff) << 13;
  const uint32_t rescaled = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  return bit_cast<float>(uint32_t(half & 0x8000) << 16 | rescaled | (magnitude >= 0x0f800000 ? 0x7f800000 : 0));
}
// For NaN and for magnitudes up to 65504.
OCTAVO_INLINE uint16_t to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
  if (magnitude > 0x7f800000) return 0x7e00;
  // Beside 0.5, a float's last bit is worth float16's smallest step.
  if (magnitude < 0x38800000) return uint16_t(sign | (bit_cast<uint32_t>(fabsf(value) + 0.5f) & 0x7ff));
  return uint16_t(sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

OCTAVO_INLINE Floats load_float16(const void* source) {
  return each_lane([&](int i) { return from_float16(element<uint16_t>(source, i)); });
}
OCTAVO_INLINE void store_float16(void* target, Floats a) {
  uint16_t halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = to_float16(a.lane[i]);
  memcpy(target, halves, sizeof halves);
}
// Each lane has a pair of bfloat16.
OCTAVO_INLINE Floats load_first_bfloat16(const void* pairs) {
  return each_lane([&](int i) { return bit_cast<float>(element<uint32_t>(pairs, i) << 16); });
}
OCTAVO_INLINE Floats load_second_bfloat16(const void* pairs) {
  return each_lane([&](int i) { return bit_cast<float>(element<uint32_t>(pairs, i) & 0xffff0000); });
}

}  // namespace octavo::OCTAVO_ISA
