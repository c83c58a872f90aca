// Rounds queries, keys and values to int16, each head of each token under a scale of its own.
#pragma once

#include "kernels/pages.h"

namespace octavo::OCTAVO_ISA {

// A query's product with a key is at most that of their lengths, and 46,340 ^ 2 < 2 ^ 31. Rounding adds up to 12.
constexpr float kLongestCodes = 46300;
constexpr float kLargestCode = 32767;
// Values and their weights share 31 bits. Rounding adds up to half a step to each weight.
constexpr float kLargestValueCode = 16383;
constexpr float kMostWeightCodes = 0x1p31f / kLargestValueCode * 0.999f - kSpanTokens / 2;

// Writes a multiple of kLanes codes, and returns their scale, which a bfloat16 holds. It is NaN if a number is not
// finite.
inline float round_head(const float* head, int size, float largest_code, float longest_codes, int16_t* codes) {
  Floats magnitudes = splat(1e-30f), squares = splat(0);
  for (int i = 0; i < size; i += kLanes) magnitudes = max(abs(load_up_to(head + i, size - i)), magnitudes);
  const float largest = max_lane(magnitudes);
  for (int i = 0; i < size; i += kLanes) {
    // Over the largest, so that no square overflows.
    const Floats ratios = load_up_to(head + i, size - i) * splat(1 / largest);
    squares = multiply_add(ratios, ratios, squares);
  }
  const float by_length = sqrtf(sum_lanes(squares)) / longest_codes;
  const float least = largest * (by_length < 1 / largest_code ? 1 / largest_code : by_length);
  const float scale = least == least ? bit_cast<float>((bit_cast<uint32_t>(least) + 0x10000) & 0xffff0000) : NAN;
  for (int i = 0; i < size; i += kLanes) store_int16(codes + i, load_up_to(head + i, size - i) * splat(1 / scale));
  return scale;
}

// A prepared query ends in its scale.
inline void prepare_integer_query(const float* query, float factor, int size, float* prepared) {
  float scaled[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) store(scaled + i, load_up_to(query + i, size - i) * splat(factor));
  prepared[kQueryStride - 1] =
      round_head(scaled, size, kLargestCode, kLongestCodes, reinterpret_cast<int16_t*>(prepared));
}

inline void write_integer_page(const PageLayout& layout, const float* key, const float* value, int token,
                               uint8_t* page) {
  auto& scales = const_cast<TokenScales&>(token_scales(layout, page));
  const int size = layout.head_size;
  int16_t codes[kMaxHeadSize];
  const float key_scale = round_head(key, size, kLargestCode, kLongestCodes, codes);
  scales.keys[token] = uint16_t(bit_cast<uint32_t>(key_scale) >> 16);
  for (int i = 0; i < size; i += 2) memcpy(page + (i / 2 * kPageTokens + token) * 4, codes + i, 4);

  const float value_scale = round_head(value, size, kLargestValueCode, kInfinity, codes);
  scales.values[token] = uint16_t(bit_cast<uint32_t>(value_scale) >> 16);
  int16_t* pairs = reinterpret_cast<int16_t*>(page + layout.key_bytes) + token / 2 * 2 * layout.padded_head_size;
  for (int i = 0; i < size; ++i) pairs[2 * i + token % 2] = codes[i];
}

}  // namespace octavo::OCTAVO_ISA
