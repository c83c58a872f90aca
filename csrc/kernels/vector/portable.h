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

OCTAVO_INLINE Floats load_float16(const void* source) {
  return each_lane([&](int i) { return from_float16(element<uint16_t>(source, i)); });
}
OCTAVO_INLINE void store_float16(void* target, Floats a) {
  uint16_t halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(narrow_float<5, 10>(a.lane[i]));
  memcpy(target, halves, sizeof halves);
}
// Each lane has a pair of bfloat16.
OCTAVO_INLINE Floats load_first_bfloat16(const void* pairs) {
  return each_lane([&](int i) { return bit_cast<float>(element<uint32_t>(pairs, i) << 16); });
}
OCTAVO_INLINE Floats load_second_bfloat16(const void* pairs) {
  return each_lane([&](int i) { return bit_cast<float>(element<uint32_t>(pairs, i) & 0xffff0000); });
}

OCTAVO_INLINE Floats load_bfloat16(const void* source) {
  return each_lane([&](int i) { return bit_cast<float>(uint32_t(element<uint16_t>(source, i)) << 16); });
}
OCTAVO_INLINE Floats load_int8(const void* source) {
  return each_lane([&](int i) { return float(element<int8_t>(source, i)); });
}
OCTAVO_INLINE Floats load_uint8(const void* source) {
  return each_lane([&](int i) { return float(element<uint8_t>(source, i)); });
}
// Both move the bits into a float16. For e4m3, that leaves the number too small by kE4m3Factor.
OCTAVO_INLINE Floats load_e4m3(const void* source) {
  return each_lane([&](int i) { return from_float16(uint16_t(element<int8_t>(source, i) * 128) & 0xbf80); });
}
OCTAVO_INLINE Floats load_e5m2(const void* source) {
  return each_lane([&](int i) { return from_float16(uint16_t(element<uint8_t>(source, i) << 8)); });
}
// For whole numbers in [-127, 127]. Anything else stores some byte.
OCTAVO_INLINE void store_int8(void* target, Floats whole) {
  for (int i = 0; i < kLanes; ++i)
    static_cast<uint8_t*>(target)[i] = uint8_t(bit_cast<uint32_t>(whole.lane[i] + kRounder));
}

// A lane is four bytes, or one int32.
struct Words {
  uint32_t lane[kLanes];
};

template <typename Make>
OCTAVO_INLINE Words each_word(const Make& make) {
  return {{uint32_t(make(0)), uint32_t(make(1)), uint32_t(make(2)), uint32_t(make(3))}};
}

OCTAVO_INLINE Words load_words(const void* source) { return element<Words>(source, 0); }
OCTAVO_INLINE void store_words(void* target, Words a) { memcpy(target, &a, sizeof a); }
OCTAVO_INLINE Words splat_word(uint32_t word) { return {{word, word, word, word}}; }
OCTAVO_INLINE Words operator&(Words a, Words b) {
  return each_word([&](int i) { return a.lane[i] & b.lane[i]; });
}
OCTAVO_INLINE Words operator|(Words a, Words b) {
  return each_word([&](int i) { return a.lane[i] | b.lane[i]; });
}
OCTAVO_INLINE Words operator<<(Words a, int bits) {
  return each_word([&](int i) { return a.lane[i] << bits; });
}
OCTAVO_INLINE Words operator>>(Words a, int bits) {
  return each_word([&](int i) { return a.lane[i] >> bits; });
}
// Replaces each byte, which is under 16, with its entry of the table.
OCTAVO_INLINE Words look_up(const uint8_t* table, Words indices) {
  uint8_t bytes[sizeof(Words)];
  store_words(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_words(bytes);
}
// A byte for each lane.
OCTAVO_INLINE Words widen_bytes(const void* source) {
  return each_word([&](int i) { return element<uint8_t>(source, i); });
}
// The same bits.
OCTAVO_INLINE Floats as_floats(Words a) { return element<Floats>(&a, 0); }
OCTAVO_INLINE Words gather(const uint32_t* table, Words indices) {
  return each_word([&](int i) { return table[indices.lane[i]]; });
}

// 512 entries of 16 bits, and then a word of padding.
struct HalfTable {
  const void* entries;

  OCTAVO_INLINE explicit HalfTable(const void* source) : entries(source) {}
  // Replaces each half of each word with its entry.
  OCTAVO_INLINE Words look_up(Words indices) const {
    return each_word([&](int i) {
      const uint32_t second = element<uint16_t>(entries, indices.lane[i] >> 16);
      return element<uint16_t>(entries, indices.lane[i] & 0xffff) | second << 16;
    });
  }
};

OCTAVO_INLINE Words as_words(Floats a) { return element<Words>(&a, 0); }
OCTAVO_INLINE Floats to_floats(Words a) {
  return each_lane([&](int i) { return float(int32_t(a.lane[i])); });
}
// For whole numbers under 2^22 in magnitude. Anything else gives some word.
OCTAVO_INLINE Words to_words(Floats a) {
  return each_word([&](int i) { return bit_cast<uint32_t>(a.lane[i] + kRounder) - bit_cast<uint32_t>(kRounder); });
}
// Every second lane of `a` and then of `b`, from the lane 0 or 1 on.
template <int kFirst>
OCTAVO_INLINE Floats alternate_lanes(Floats a, Floats b) {
  return {{a.lane[kFirst], a.lane[kFirst + 2], b.lane[kFirst], b.lane[kFirst + 2]}};
}
// Rounds to even. For magnitudes up to 32,767. Anything else stores some number.
OCTAVO_INLINE void store_int16(void* target, Floats a) {
  uint16_t halves[kLanes];
  for (int i = 0; i < kLanes; ++i) halves[i] = uint16_t(bit_cast<uint32_t>(a.lane[i] + kRounder));
  memcpy(target, halves, sizeof halves);
}
// Adds to each lane the products of its two pairs of int16. The sums wrap around.
OCTAVO_INLINE Words add_pair_products(Words sums, Words a, Words b) {
  return each_word([&](int i) {
    const auto product = [&](int bit) { return uint32_t(int16_t(a.lane[i] >> bit) * int16_t(b.lane[i] >> bit)); };
    return sums.lane[i] + product(0) + product(16);
  });
}

// Exact sums of products of four unsigned codes in each lane with four signed activations in [-127, 127], for one unit.
// Each code counts as itself less kOrigin, which suits the instruction set.
template <int kBits>
struct Dot {
  static constexpr int kOrigin = 0;
  // Whether a lane keeps two sums of 16 bits: one for the first two of its four products, and one for the others.
  // Such a `Dot` also has `first`, which is `add` to zero.
  static constexpr bool kHasShortSums = false;
  using Codes = Words;

  static OCTAVO_INLINE Codes prepare(Words codes) { return codes; }
  static OCTAVO_INLINE Words add(Words sums, Codes codes, Words activations) {
    return each_word([&](int i) {
      int sum = 0;
      for (int bit = 0; bit < 32; bit += 8) sum += uint8_t(codes.lane[i] >> bit) * int8_t(activations.lane[i] >> bit);
      return sums.lane[i] + uint32_t(sum);
    });
  }
  static OCTAVO_INLINE Floats end(Words sums) { return to_floats(sums); }
};

}  // namespace octavo::OCTAVO_ISA
