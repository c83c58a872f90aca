// Attention over one span of keys. A lane owns a key while scores are made, and a dimension while values
// are mixed, so each sum has one order. A masked key adds an exact zero. Prefill and decode therefore
// give the same bits.
#pragma once

#include "kernels/pages.h"

namespace octavo::OCTAVO_ISA {

struct Float32Cache {
  using Element = float;
  static constexpr bool kHasTokenScales = false;
  static OCTAVO_INLINE Floats read(const Element* source) { return load(source); }
  static OCTAVO_INLINE void write(Element* target, Floats values) { store(target, values); }
};
struct Float16Cache {
  using Element = uint16_t;
  static constexpr bool kHasTokenScales = true;
  static OCTAVO_INLINE Floats read(const Element* source) { return load_float16(source); }
  static OCTAVO_INLINE void write(Element* target, Floats values) { store_float16(target, clamp(values, 65504)); }
};
template <int kExponentBits, int kLimit>
struct Float8Cache {
  using Element = uint8_t;
  static constexpr bool kHasTokenScales = false;
  static OCTAVO_INLINE Floats read(const Element* source) {
    return kExponentBits == 4 ? load_e4m3(source) : load_e5m2(source);
  }
  static OCTAVO_INLINE void write(Element* target, Floats values) {
    float lanes[kLanes];
    store(lanes, clamp(values, kLimit));
    for (int i = 0; i < kLanes; ++i) target[i] = Element(narrow_float<kExponentBits, 7 - kExponentBits>(lanes[i]));
  }
};

template <typename Body>
OCTAVO_INLINE void with_cache(CacheType type, const Body& body) {
  if (type == CacheType::kFloat32) return body(Float32Cache{});
  if (type == CacheType::kFloat8E4m3) return body(Float8Cache<4, 448>{});
  if (type == CacheType::kFloat8E5m2) return body(Float8Cache<5, 57344>{});
  body(Float16Cache{});
}

// The power of two by which one head is divided to fit float16. It is 1 unless the largest element would overflow, or
// lie near the subnormal numbers. Then it brings that element into [2^14, 2^15).
inline float choose_token_scale(const float* head, int size, float layer_scale) {
  Floats magnitudes = splat(0);
  for (int i = 0; i < size; i += kLanes) magnitudes = max(magnitudes, abs(load_up_to(head + i, size - i)));
  const float largest = max_lane(magnitudes) / layer_scale;
  if (largest == 0 || (largest >= 0x1p-8f && largest <= 65504)) return 1;
  const float power = bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7f800000);
  return (power < 0x1p-100f ? 0x1p-100f : power) * 0x1p-14f;
}

inline void write_page(const PageLayout& layout, const float* key, const float* value, int token, uint8_t* page) {
  with_cache(layout.type, [&](auto cache) {
    using Cache = decltype(cache);
    using Element = typename Cache::Element;
    Element* keys = reinterpret_cast<Element*>(page) + token;
    Element* values = reinterpret_cast<Element*>(page + layout.key_bytes) + token * layout.padded_head_size;
    float key_scale = 1, value_scale = 1;
    if constexpr (Cache::kHasTokenScales) {
      key_scale = choose_token_scale(key, layout.head_size, layout.key_scale);
      value_scale = choose_token_scale(value, layout.head_size, layout.value_scale);
      auto& scales = const_cast<TokenScales&>(token_scales(layout, page));
      scales.keys[token] = uint16_t(bit_cast<uint32_t>(key_scale) >> 16);
      scales.values[token] = uint16_t(bit_cast<uint32_t>(value_scale) >> 16);
    }
    for (int i = 0; i < layout.head_size; i += kLanes) {
      const int count = smaller(kLanes, layout.head_size - i);
      Element lanes[kLanes];
      Cache::write(lanes, load_up_to(key + i, count) / splat(layout.key_scale * key_scale));
      for (int lane = 0; lane < count; ++lane) keys[(i + lane) * kPageTokens] = lanes[lane];
      Cache::write(values + i, load_up_to(value + i, count) / splat(layout.value_scale * value_scale));
    }
  });
}

// Scores of kAttentionColumns keys from `key` on.
template <typename Cache, int kRows>
OCTAVO_NOINLINE void score_keys(const ReadAhead& ahead, const float* queries, int key, float* scores) {
  using Element = typename Cache::Element;
  const SpanTask& task = ahead.task;
  const Element* keys[kAttentionVectors];
  const Element* later[kAttentionVectors];
  Floats sums[kRows][kAttentionVectors];
  OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
    const int column = key + v * kLanes;
    keys[v] = reinterpret_cast<const Element*>(task.pages[column / kPageTokens]) + column % kPageTokens;
    later[v] = reinterpret_cast<const Element*>(ahead.after_keys(column / kPageTokens));
    if constexpr (Cache::kHasTokenScales) prefetch(&token_scales(task.layout, task.pages[column / kPageTokens]));
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = splat(0);
  }
  const size_t head_size = task.layout.head_size;
  OCTAVO_KEEP_LOOP for (size_t i = 0; i < head_size; ++i) {
    Floats column[kAttentionVectors];
    OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
      if (v * kLanes % kPageTokens == 0) prefetch(later[v] + i * kPageTokens);
      column[v] = Cache::read(keys[v] + i * kPageTokens);
    }
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats query = splat(queries[row * kQueryStride + i]);
      OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) sums[row][v] =
          multiply_add(column[v], query, sums[row][v]);
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
      store(scores + row * kSpanTokens + key + v * kLanes, sums[row][v]);
    }
  }
}

// Most spans have none, and are spared the multiplications, which would change no bit. A stale scale counts too.
OCTAVO_INLINE bool has_scale_other_than_one(const ReadAhead& ahead) {
  constexpr uint64_t kFourOnes = 0x3f803f803f803f80;
  constexpr int kWords = sizeof(TokenScales) / sizeof kFourOnes;
  uint64_t differences[kWords] = {}, any = 0;
  for (int page = ahead.first_page; page < ahead.end_page; ++page) {
    const auto* words = reinterpret_cast<const uint64_t*>(&token_scales(ahead.task.layout, ahead.task.pages[page]));
    OCTAVO_KEEP_LOOP for (int i = 0; i < kWords; ++i) differences[i] |= words[i] ^ kFourOnes;
  }
  for (uint64_t difference : differences) any |= difference;
  return any != 0;
}

// Multiplies each row's entries for the pages in hand by the scales of their keys, or of their values.
template <int kRows, bool kOfKeys>
OCTAVO_INLINE void apply_token_scales(const ReadAhead& ahead, float* rows) {
  for (int page = ahead.first_page; page < ahead.end_page; ++page) {
    const TokenScales& scales = token_scales(ahead.task.layout, ahead.task.pages[page]);
    OCTAVO_UNROLL for (int token = 0; token < kPageTokens; token += kLanes) {
      const Floats factors = load_bfloat16((kOfKeys ? scales.keys : scales.values) + token);
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
        float* entries = rows + row * kSpanTokens + page * kPageTokens + token;
        store(entries, load(entries) * factors);
      }
    }
  }
}

// Turns the scores [from, to) into weights, zero outside [first, end). Both `from` and `to` are page borders.
inline void weigh_keys(float* scores, int from, int to, int first, int end, float cap, float* totals) {
  if (first >= end) {
    for (int i = from; i < to; i += kLanes) store(scores + i, splat(0));
    totals[kPartialMaximum] = -kInfinity;
    totals[kPartialTotal] = 0;
    return;
  }
  if (cap > 0) {
    for (int i = from; i < to; i += kLanes) store(scores + i, soft_cap(load(scores + i), cap));
  }
  for (int i = from; i < first; ++i) scores[i] = -kInfinity;
  for (int i = end; i < to; ++i) scores[i] = -kInfinity;
  Floats best = splat(-kInfinity), sums = splat(0);
  for (int i = from; i < to; i += kLanes) best = max(best, load(scores + i));
  const float maximum = max_lane(best);
  for (int i = from; i < to; i += kLanes) {
    const Floats weights = exp(load(scores + i) - splat(maximum));
    store(scores + i, weights);
    sums = sums + weights;
  }
  totals[kPartialMaximum] = maximum;
  totals[kPartialTotal] = sum_lanes(sums);
}

// Reads no value outside [first, end): the rest of a page may hold another request's NaN.
template <typename Cache, int kRows, int kVectors>
OCTAVO_NOINLINE void mix_values(const ReadAhead& ahead, const float* weights, int first, int end, int dimension,
                                float* partials) {
  using Element = typename Cache::Element;
  const SpanTask& task = ahead.task;
  const size_t stride = task.layout.padded_head_size;
  Floats sums[kRows][kVectors];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = splat(0);
  }
  for (int key = first; key < end;) {
    const int page = key / kPageTokens, page_end = smaller(end, (page + 1) * kPageTokens);
    const size_t offset = key % kPageTokens * stride + dimension;
    const Element* values = reinterpret_cast<const Element*>(task.pages[page] + task.layout.key_bytes) + offset;
    const Element* later = reinterpret_cast<const Element*>(ahead.after_values(page)) + offset;
    OCTAVO_KEEP_LOOP for (; key < page_end; ++key, values += stride, later += stride) {
      Floats value[kVectors];
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes * sizeof(Element) % 64 == 0) prefetch(later + v * kLanes);
        value[v] = Cache::read(values + v * kLanes);
      }
      OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats weight = splat(weights[row * kSpanTokens + key]);
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(value[v], weight, sums[row][v]);
      }
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(partials + row * (stride + kPartialExtra) + dimension + v * kLanes, sums[row][v]);
    }
  }
}

template <typename Cache, int kRows>
void attend_rows(const SpanTask& task, int first_row) {
  const int first = task.first[first_row], end = larger(first, task.end[first_row + kRows - 1]);
  const ReadAhead ahead{task, first / kPageTokens, (end + kPageTokens - 1) / kPageTokens};
  const int from = ahead.first_page * kPageTokens, to = ahead.end_page * kPageTokens;
  const int dimensions = task.layout.padded_head_size, stride = dimensions + kPartialExtra;
  float* partials = task.partials + size_t(first_row) * stride;

  alignas(64) float scores[kRows * kSpanTokens];
  for (int key = from - from % kAttentionColumns; key < to && first < end; key += kAttentionColumns) {
    score_keys<Cache, kRows>(ahead, task.queries + size_t(first_row) * kQueryStride, key, scores);
  }
  const bool is_scaled = Cache::kHasTokenScales && first < end && has_scale_other_than_one(ahead);
  if (is_scaled) apply_token_scales<kRows, true>(ahead, scores);
  for (int row = 0; row < kRows; ++row) {
    weigh_keys(scores + row * kSpanTokens, from, to, task.first[first_row + row], task.end[first_row + row],
               task.soft_cap, partials + row * stride + dimensions);
  }
  if (is_scaled) apply_token_scales<kRows, false>(ahead, scores);
  int dimension = 0;
  for (; dimension + kAttentionColumns <= dimensions; dimension += kAttentionColumns) {
    mix_values<Cache, kRows, kAttentionVectors>(ahead, scores, first, end, dimension, partials);
  }
  if constexpr (kAttentionColumns > 16) {
    for (; dimension < dimensions; dimension += kLanes) {
      mix_values<Cache, kRows, 1>(ahead, scores, first, end, dimension, partials);
    }
  }
}

inline void attend_span(const SpanTask& task) {
  const int tiles = (task.rows + kAttentionRows - 1) / kAttentionRows;
  with_cache(task.layout.type, [&](auto cache) {
    for (int tile = 0; tile < tiles; ++tile) {
      const int begin = task.rows * tile / tiles, end = task.rows * (tile + 1) / tiles;
      with_constant<kAttentionRows>(
          end - begin, [&](auto rows) { attend_rows<decltype(cache), decltype(rows)::value>(task, begin); });
    }
  });
}

}  // namespace octavo::OCTAVO_ISA
