// What every vector layer builds on.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

#ifdef _MSC_VER
#define OCTAVO_INLINE __forceinline
#define OCTAVO_NOINLINE __declspec(noinline)
#define OCTAVO_UNROLL
#define OCTAVO_KEEP_LOOP
#else
#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_NOINLINE __attribute__((noinline))
// A tile's arrays live in registers only if every loop over them is unrolled.
#define OCTAVO_UNROLL _Pragma("GCC unroll 32")
// Unrolling any further would only spill them.
#define OCTAVO_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

namespace octavo::OCTAVO_ISA {

constexpr float kInfinity = HUGE_VALF;

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

template <typename To, typename From>
OCTAVO_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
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
