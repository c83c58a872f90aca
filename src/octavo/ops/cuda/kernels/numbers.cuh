// Number types and their conversions. No CUDA header is included anywhere, so NVRTC needs no toolkit.
#pragma once

using Byte = unsigned char;
using Signed = signed char;
using Word = unsigned int;
using Offset = long long;

struct Half {
  unsigned short bits;
};
struct Bfloat {
  unsigned short bits;
};
struct E4m3 {
  Byte bits;
};
struct E5m2 {
  Byte bits;
};

// Every kernel is launched with this many threads in a block.
constexpr int kThreads = 128;
constexpr int kWarps = kThreads / 32;

#ifdef __CUDACC_RTC__
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

__device__ inline float to_float(float x) { return x; }
__device__ inline float to_float(Byte x) { return x; }
__device__ inline float to_float(Signed x) { return x; }
__device__ inline float to_float(Half x) { return half_to_float(x.bits); }
__device__ inline float to_float(Bfloat x) { return __uint_as_float(Word(x.bits) << 16); }
__device__ inline float to_float(E5m2 x) { return half_to_float(x.bits << 8); }
// Those bits make a float16 of 2**-8 of the value, subnormal or not. The code for NaN becomes 480.
__device__ inline float to_float(E4m3 x) { return 256 * half_to_float(Word(Signed(x.bits)) << 7 & 0xBF80); }

// Drops that many low bits, to the nearest, with ties to even.
template <int kDropped>
__device__ inline Word round_bits(Word bits) {
  return (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

template <int kMantissa>
__device__ inline Byte float8_bits(float x, float limit) {
  constexpr Word kBias = (1 << (6 - kMantissa)) - 1, kDropped = 23 - kMantissa;
  constexpr Word kSmallestNormal = (128 - kBias) << 23;
  // The last bit of this power of two is worth the smallest subnormal, so an addition does the rounding.
  constexpr Word kAnchor = kSmallestNormal + (kDropped << 23);
  if (x != x) return 0x7F;
  const float magnitude = fminf(fabsf(x), limit);
  const Word bits = __float_as_uint(magnitude);
  const Word code = bits < kSmallestNormal ? __float_as_uint(magnitude + __uint_as_float(kAnchor)) - kAnchor
                                           : round_bits<kDropped>(bits - ((127 - kBias) << 23));
  return code | (__float_as_uint(x) >> 24 & 0x80);
}

__device__ inline void store(float& target, float x) { target = x; }
__device__ inline void store(Half& target, float x) { target.bits = float_to_half(x); }
__device__ inline void store(Bfloat& target, float x) {
  target.bits = x != x ? 0x7FC0 : round_bits<16>(__float_as_uint(x));
}
// These two saturate.
__device__ inline void store(E4m3& target, float x) { target.bits = float8_bits<3>(x, 448); }
__device__ inline void store(E5m2& target, float x) { target.bits = float8_bits<2>(x, 57344); }

// Eight neighbours, which move in one access, or in two if they are floats.
template <typename T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Octet {
  T items[8];
};

// With zeros past the row's end. `kIsAligned` promises that the width is a multiple of 8, and `column` within it.
template <bool kIsAligned, typename T>
__device__ inline void load_octet(const T* row, int column, int width, float (&values)[8]) {
  if constexpr (kIsAligned) {
    const Octet<T> octet = *reinterpret_cast<const Octet<T>*>(row + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = to_float(octet.items[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = column + i < width ? to_float(row[column + i]) : 0;
  }
}

// Over each run of `kLanes` lanes. The whole warp must call it.
template <int kLanes = 32>
__device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}
