// What every vector layer builds on.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <limits>

#if defined(_MSC_VER) && !defined(__clang__)
// Before 2022, it fuses a multiply and an add unless told not to.
#pragma fp_contract(off)
#define OCTAVO_INLINE __forceinline
#define OCTAVO_INLINE_LAMBDA
#define OCTAVO_NOINLINE __declspec(noinline)
#define OCTAVO_UNROLL
#define OCTAVO_KEEP_LOOP
#define OCTAVO_FORGET_MEMORY
#define OCTAVO_FORGET(pointer)
#else
#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_INLINE_LAMBDA __attribute__((always_inline))
#define OCTAVO_NOINLINE __attribute__((noinline))
// A tile's arrays live in registers only if every loop over them is unrolled.
#define OCTAVO_UNROLL _Pragma("GCC unroll 32")
// Unrolling any further would only spill them.
#define OCTAVO_KEEP_LOOP _Pragma("GCC unroll 1")
// Or GCC would carry a copy of sums that a tile leaves in memory on purpose, and spill it.
#define OCTAVO_FORGET_MEMORY __asm__ volatile("" ::: "memory")
// Keeps one register for a pointer. GCC would derive several from it, and reorder what they do.
#define OCTAVO_FORGET(pointer) __asm__ volatile("" : "+r"(pointer))
#endif

namespace octavo::OCTAVO_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

constexpr size_t divide_up(size_t total, size_t parts) { return (total + parts - 1) / parts; }

template <typename To, typename From>
OCTAVO_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to a float with fewer bits, ties to even. The magnitude must be NaN, or within the new range.
template <int kExponentBits, int kMantissaBits>
OCTAVO_INLINE uint32_t narrow_float(float value) {
  constexpr uint32_t kWidth = kExponentBits + kMantissaBits, kAllOnes = (1u << kWidth) - 1;
  constexpr uint32_t kDropped = 23 - kMantissaBits, kRebias = 128 - (1u << (kExponentBits - 1));
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff, sign = bits >> 31 << kWidth;
  if (magnitude > 0x7f800000) return kAllOnes;
  if (magnitude < (kRebias + 1) << 23) {
    // Beside this number, a float's last bit is worth the narrow type's smallest step.
    const float anchor = bit_cast<float>((kRebias + 1 + kDropped) << 23);
    return sign | (bit_cast<uint32_t>(fabsf(value) + anchor) & kAllOnes);
  }
  const uint32_t half_step = (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  return sign | (magnitude - (kRebias << 23) + half_step) >> kDropped;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>) for a count in [1, kLimit], to pick a tile's shape at run time.
template <int kLimit, typename Body>
OCTAVO_INLINE void with_constant(int count, const Body& body) {
  if constexpr (kLimit > 1) {
    if (count < kLimit) return with_constant<kLimit - 1>(count, body);
  }
  body(Constant<kLimit>{});
}

}  // namespace octavo::OCTAVO_ISA
