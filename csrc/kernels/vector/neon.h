// NEON with the dot product: 32 registers of 4 floats. portable.h says what each function means.
//
// A vector is a pair of registers. The tiles then have AVX2's shapes, in which a pass over a panel reads whole cache
// lines, and each input that is loaded serves four instructions.
#pragma once

#include <arm_neon.h>

#include "kernels/vector/base.h"

namespace octavo::OCTAVO_ISA {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;

struct Floats {
  float32x4_t low, high;
};

OCTAVO_INLINE void prefetch(const void* address) {
#if defined(_MSC_VER) && !defined(__clang__)
  __prefetch(address);
#else
  __builtin_prefetch(address);
#endif
}

OCTAVO_INLINE Floats splat(float value) { return {vdupq_n_f32(value), vdupq_n_f32(value)}; }
OCTAVO_INLINE Floats load(const float* source) { return {vld1q_f32(source), vld1q_f32(source + 4)}; }
OCTAVO_INLINE void store(float* target, Floats a) {
  vst1q_f32(target, a.low);
  vst1q_f32(target + 4, a.high);
}

OCTAVO_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
// A NaN in `a` comes through as well.
OCTAVO_INLINE Floats max(Floats a, Floats b) { return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats min(Floats a, Floats b) { return {vminq_f32(a.low, b.low), vminq_f32(a.high, b.high)}; }
OCTAVO_INLINE Floats round_to_even(Floats a) { return {vrndnq_f32(a.low), vrndnq_f32(a.high)}; }
OCTAVO_INLINE Floats power_of_two(Floats whole) {
  const int32x4_t low = vaddq_s32(vcvtq_s32_f32(whole.low), vdupq_n_s32(127));
  const int32x4_t high = vaddq_s32(vcvtq_s32_f32(whole.high), vdupq_n_s32(127));
  return {vreinterpretq_f32_s32(vshlq_n_s32(low, 23)), vreinterpretq_f32_s32(vshlq_n_s32(high, 23))};
}

OCTAVO_INLINE float sum_lanes(Floats a) { return vaddvq_f32(vaddq_f32(a.low, a.high)); }
OCTAVO_INLINE float max_lane(Floats a) { return vmaxvq_f32(vmaxq_f32(a.low, a.high)); }
OCTAVO_INLINE unsigned lanes_at_least(Floats a, Floats b) {
  static constexpr uint16_t kLaneBits[kLanes] = {1, 2, 4, 8, 16, 32, 64, 128};
  const uint16x8_t reached =
      vuzp1q_u16(vreinterpretq_u16_u32(vcgeq_f32(a.low, b.low)), vreinterpretq_u16_u32(vcgeq_f32(a.high, b.high)));
  return vaddvq_u16(vandq_u16(reached, vld1q_u16(kLaneBits)));
}

struct Words {
  uint32x4_t low, high;
};

OCTAVO_INLINE Words load_words(const void* source) {
  const uint32_t* words = static_cast<const uint32_t*>(source);
  return {vld1q_u32(words), vld1q_u32(words + 4)};
}
OCTAVO_INLINE void store_words(void* target, Words a) {
  vst1q_u8(static_cast<uint8_t*>(target), vreinterpretq_u8_u32(a.low));
  vst1q_u8(static_cast<uint8_t*>(target) + 16, vreinterpretq_u8_u32(a.high));
}
OCTAVO_INLINE Words splat_word(uint32_t word) { return {vdupq_n_u32(word), vdupq_n_u32(word)}; }
OCTAVO_INLINE Words operator&(Words a, Words b) { return {vandq_u32(a.low, b.low), vandq_u32(a.high, b.high)}; }
OCTAVO_INLINE Words operator|(Words a, Words b) { return {vorrq_u32(a.low, b.low), vorrq_u32(a.high, b.high)}; }
// The intrinsics that shift by an immediate take only a constant expression.
OCTAVO_INLINE Words operator<<(Words a, int bits) {
#ifdef __GNUC__
  return {a.low << bits, a.high << bits};
#else
  return {vshlq_u32(a.low, vdupq_n_s32(bits)), vshlq_u32(a.high, vdupq_n_s32(bits))};
#endif
}
OCTAVO_INLINE Words operator>>(Words a, int bits) {
#ifdef __GNUC__
  return {a.low >> bits, a.high >> bits};
#else
  return a << -bits;
#endif
}
OCTAVO_INLINE Words look_up(const uint8_t* table, Words indices) {
  const uint8x16_t entries = vld1q_u8(table);
  return {vreinterpretq_u32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_u32(indices.low))),
          vreinterpretq_u32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_u32(indices.high)))};
}
OCTAVO_INLINE Words widen_bytes(const void* source) {
  const uint16x8_t halves = vmovl_u8(vld1_u8(static_cast<const uint8_t*>(source)));
  return {vmovl_u16(vget_low_u16(halves)), vmovl_high_u16(halves)};
}

// There is no gather, so the lanes go through memory.
template <typename T>
OCTAVO_INLINE Words look_up_each(const T* table, Words indices) {
  T lanes[sizeof(Words) / sizeof(T)];
  store_words(lanes, indices);
  OCTAVO_UNROLL for (T& lane : lanes) lane = table[lane];
  return load_words(lanes);
}
OCTAVO_INLINE Words gather(const uint32_t* table, Words indices) { return look_up_each(table, indices); }

struct HalfTable {
  const uint16_t* entries;

  OCTAVO_INLINE explicit HalfTable(const void* source) : entries(static_cast<const uint16_t*>(source)) {}
  OCTAVO_INLINE Words look_up(Words indices) const { return look_up_each(entries, indices); }
};

OCTAVO_INLINE Floats as_floats(Words a) { return {vreinterpretq_f32_u32(a.low), vreinterpretq_f32_u32(a.high)}; }
OCTAVO_INLINE uint16x8_t load_halves(const void* source) { return vld1q_u16(static_cast<const uint16_t*>(source)); }
OCTAVO_INLINE Floats from_float16(uint16x8_t bits) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))), vcvt_high_f32_f16(vreinterpretq_f16_u16(bits))};
}
OCTAVO_INLINE Floats from_int16(int16x8_t whole) {
  return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(whole))), vcvtq_f32_s32(vmovl_high_s16(whole))};
}

OCTAVO_INLINE Floats load_float16(const void* source) { return from_float16(load_halves(source)); }
OCTAVO_INLINE void store_float16(void* target, Floats a) {
  vst1q_u16(static_cast<uint16_t*>(target), vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high)));
}
OCTAVO_INLINE Floats load_first_bfloat16(const void* pairs) { return as_floats(load_words(pairs) << 16); }
OCTAVO_INLINE Floats load_second_bfloat16(const void* pairs) {
  return as_floats(load_words(pairs) & splat_word(0xffff0000));
}

OCTAVO_INLINE Floats load_bfloat16(const void* source) {
  const uint16x8_t halves = load_halves(source);
  return as_floats({vshll_n_u16(vget_low_u16(halves), 16), vshll_high_n_u16(halves, 16)});
}
OCTAVO_INLINE Floats load_int8(const void* source) {
  return from_int16(vmovl_s8(vld1_s8(static_cast<const int8_t*>(source))));
}
OCTAVO_INLINE Floats load_uint8(const void* source) {
  return from_int16(vreinterpretq_s16_u16(vmovl_u8(vld1_u8(static_cast<const uint8_t*>(source)))));
}
OCTAVO_INLINE Floats load_e4m3(const void* source) {
  const int16x8_t shifted = vshll_n_s8(vld1_s8(static_cast<const int8_t*>(source)), 7);
  return from_float16(vandq_u16(vreinterpretq_u16_s16(shifted), vdupq_n_u16(0xbfff)));
}
OCTAVO_INLINE Floats load_e5m2(const void* source) {
  return from_float16(vshll_n_u8(vld1_u8(static_cast<const uint8_t*>(source)), 8));
}
OCTAVO_INLINE void store_int8(void* target, Floats whole) {
  const int16x8_t halves = vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(whole.low)), vcvtq_s32_f32(whole.high));
  vst1_s8(static_cast<int8_t*>(target), vmovn_s16(halves));
}

OCTAVO_INLINE Words as_words(Floats a) { return {vreinterpretq_u32_f32(a.low), vreinterpretq_u32_f32(a.high)}; }
OCTAVO_INLINE Floats to_floats(Words a) {
  return {vcvtq_f32_s32(vreinterpretq_s32_u32(a.low)), vcvtq_f32_s32(vreinterpretq_s32_u32(a.high))};
}
OCTAVO_INLINE Words to_words(Floats a) {
  return {vreinterpretq_u32_s32(vcvtq_s32_f32(a.low)), vreinterpretq_u32_s32(vcvtq_s32_f32(a.high))};
}
template <int kFirst>
OCTAVO_INLINE Floats alternate_lanes(Floats a, Floats b) {
  if constexpr (kFirst == 0) return {vuzp1q_f32(a.low, a.high), vuzp1q_f32(b.low, b.high)};
  return {vuzp2q_f32(a.low, a.high), vuzp2q_f32(b.low, b.high)};
}
OCTAVO_INLINE void store_int16(void* target, Floats a) {
  vst1q_s16(static_cast<int16_t*>(target), vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(a.low)), vcvtnq_s32_f32(a.high)));
}
// Slower than floats.
OCTAVO_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  const auto products = [](uint32x4_t left, uint32x4_t right) {
    const int16x8_t x = vreinterpretq_s16_u32(left), y = vreinterpretq_s16_u32(right);
    return vreinterpretq_u32_s32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
  };
  return {vaddq_u32(sums.low, products(a.low, b.low)), vaddq_u32(sums.high, products(a.high, b.high))};
}
OCTAVO_INLINE Words add_scaled_dots(Words sums, Words dots, Words factors) {
  return {vmlaq_u32(sums.low, dots.low, factors.low), vmlaq_u32(sums.high, dots.high, factors.high)};
}

// Adds the products of each lane's four codes with the four activations, which are the same in every lane.
OCTAVO_INLINE uint32x4_t add_products(uint32x4_t sums, uint32x4_t codes, uint32x4_t activations) {
#if defined(__GNUC__) && !defined(__clang__)
  // This form reads one lane. GCC would broadcast it first, with a load that takes no offset.
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(activations[0]));
  return sums;
#else
  return vreinterpretq_u32_s32(
      vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(activations)));
#endif
}

// sdot adds in 32 bits, so nothing saturates. It takes signed bytes, so codes of 8 bits are centred.
template <int kBits>
struct Dot {
  static constexpr int kOrigin = kBits == 8 ? 128 : 0;
  static constexpr bool kHasShortSums = false;
  using Codes = Words;

  static OCTAVO_INLINE Codes prepare(Words codes) {
    if constexpr (kOrigin == 0) return codes;
    const uint32x4_t signs = vdupq_n_u32(0x80808080);
    return {veorq_u32(codes.low, signs), veorq_u32(codes.high, signs)};
  }
  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
    return {add_products(sums.low, codes.low, activations.low), add_products(sums.high, codes.high, activations.high)};
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats(sums); }
};

}  // namespace octavo::OCTAVO_ISA
