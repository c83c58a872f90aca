// Attention over one span of keys in 16-bit integers, which x86 multiplies at twice the rate of floats. Integer sums
// are exact, and a row's weights are rounded by a scale that depends on that row alone. Prefill and decode therefore
// give the same bits.
#pragma once

#include "kernels/integer_pages.h"

namespace octavo::OCTAVO_ISA {

// The padding keeps a tile's rows out of each other's sets in the cache.
constexpr int kScoreStride = kSpanTokens + 16, kWeightStride = kSpanTokens + 32;

template <int kRows, int kVectors>
OCTAVO_INLINE void add_pairs(Words (&sums)[kRows][kVectors], const Words (&columns)[kVectors], const void* pairs,
                             size_t row_bytes) {
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    uint32_t pair;
    memcpy(&pair, static_cast<const uint8_t*>(pairs) + row * row_bytes, sizeof pair);
    const Words both = splat_word(pair);
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = add_pair_products(sums[row][v], columns[v], both);
  }
}

// Scores of kAttentionColumns keys from `key` on, but for the queries' scales.
template <int kRows, bool kFetches>
OCTAVO_NOINLINE void score_integer_keys(const ReadAhead& ahead, const float* queries, int key, float* scores) {
  const SpanTask& task = ahead.task;
  const uint8_t *keys[kAttentionVectors], *later[kAttentionVectors];
  Words sums[kRows][kAttentionVectors];
  OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
    const int page = key / kPageTokens + v * kLanes / kPageTokens;
    keys[v] = task.pages[page] + (key + v * kLanes) % kPageTokens * 4;
    later[v] = ahead.after_keys(page);
    if (kFetches) prefetch(&token_scales(task.layout, task.pages[page]));
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) sums[row][v] = splat_word(0);
  }
  const size_t bytes = task.layout.key_bytes;
  OCTAVO_KEEP_LOOP for (size_t at = 0; at < bytes; at += kPageTokens * 4, ++queries) {
    Words columns[kAttentionVectors];
    OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
      if (kFetches && v * kLanes % kPageTokens == 0) prefetch(later[v] + at);
      columns[v] = load_words(keys[v] + at);
    }
    add_pairs(sums, columns, queries, kQueryStride * sizeof(float));
  }
  OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
    const int column = key + v * kLanes;
    const Floats scales =
        load_bfloat16(token_scales(task.layout, task.pages[column / kPageTokens]).keys + column % kPageTokens);
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      store(scores + row * kScoreStride + column, to_floats(sums[row][v]) * scales);
    }
  }
}

// 2 ^ x for x <= 0, within 3e-6. It stops at 2 ^ -60, so that no product with it is denormal. The vectors take each
// step together, since one alone would wait for the step before.
template <int kCount>
OCTAVO_INLINE void raise_two_to(Floats (&x)[kCount]) {
  // Adding it leaves the biased exponent in the low bits.
  const Floats rounder = splat(0x1.8p23f + 127);
  constexpr float kTerms[] = {0.0095828558f, 0.055906468f, 0.24024099f, 0.69312419f, 1};
  Floats rounded[kCount], series[kCount];
  OCTAVO_UNROLL for (int v = 0; v < kCount; ++v) x[v] = max(splat(-60), x[v]);
  OCTAVO_UNROLL for (int v = 0; v < kCount; ++v) rounded[v] = x[v] + rounder;
  OCTAVO_UNROLL for (int v = 0; v < kCount; ++v) x[v] = x[v] - (rounded[v] - rounder);
  OCTAVO_UNROLL for (int term = 1; term < 5; ++term) {
    OCTAVO_UNROLL for (int v = 0; v < kCount; ++v) {
      series[v] = multiply_add(term == 1 ? splat(kTerms[0]) : series[v], x[v], splat(kTerms[term]));
    }
  }
  OCTAVO_UNROLL for (int v = 0; v < kCount; ++v) x[v] = series[v] * as_floats(as_words(rounded[v]) << 23);
}

// One row's softmax. Its three steps each end in a sum over the lanes, so a tile's rows take each step together.
struct SoftmaxRow {
  float *scores, *totals;
  // It sees the keys [first, end), which lie in the vectors [from, to).
  int first, end, from, to;
  // What turns a score into its true value, and then a weight's code into the weight times the scale of its value.
  float scale;

  OCTAVO_INLINE void find_maximum(float cap) {
    if (cap > 0) {
      for (int i = from; i < to; i += kLanes) store(scores + i, soft_cap(load(scores + i) * splat(scale), cap));
      scale = 1;
    }
    for (int i = from; i < first; ++i) scores[i] = -kInfinity;
    for (int i = end; i < to; ++i) scores[i] = -kInfinity;
    Floats best = splat(-kInfinity);
    for (int i = from; i < to; i += kAttentionColumns) {
      Floats own = load(scores + i);
      OCTAVO_UNROLL for (int v = 1; v < kAttentionVectors; ++v) own = max(own, load(scores + i + v * kLanes));
      best = max(best, own);
    }
    totals[kPartialMaximum] = max_lane(best);
  }

  OCTAVO_INLINE void weigh(const float* value_scales) {
    // A key that the row does not see may have any scale, even another request's NaN.
    alignas(64) float seen[kSpanTokens];
    if (from < first || end < to) {
      for (int i = from; i < to; i += kLanes) store(seen + i, load(value_scales + i));
      for (int i = from; i < first; ++i) seen[i] = 0;
      for (int i = end; i < to; ++i) seen[i] = 0;
      value_scales = seen;
    }
    const Floats maximum = splat(totals[kPartialMaximum]), factor = splat(scale * 1.44269504f);
    Floats total = splat(0), sum = splat(0), largest = splat(0);
    for (int i = from; i < to; i += kAttentionColumns) {
      Floats weights[kAttentionVectors];
      OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) weights[v] =
          (load(scores + i + v * kLanes) - maximum) * factor;
      raise_two_to(weights);
      OCTAVO_UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
        const Floats scaled = weights[v] * load(value_scales + i + v * kLanes);
        store(scores + i + v * kLanes, scaled);
        total = total + weights[v];
        sum = sum + scaled;
        largest = max(largest, scaled);
      }
    }
    totals[kPartialMaximum] *= scale;
    totals[kPartialTotal] = sum_lanes(total);
    const float by_largest = max_lane(largest) * (1.0001f / kLargestCode), by_sum = sum_lanes(sum) / kMostWeightCodes;
    scale = by_sum < by_largest ? by_largest : by_sum;
  }

  OCTAVO_INLINE void round(int16_t* codes) const {
    const Floats factor = splat(scale > 1e-37f ? 1 / scale : 0);
    for (int i = from; i < to; i += kAttentionColumns) {
      OCTAVO_UNROLL for (int v = 0; v < kAttentionColumns; v += kLanes)
          store_int16(codes + i + v, load(scores + i + v) * factor);
    }
  }
};

// The rows of one tile, and the pages that any of them sees.
struct PairTile {
  int first_row, rows, first_page, end_page;
};

inline void weigh_tile(const SpanTask& task, const PairTile& tile, const float* value_scales, float* scores,
                       int16_t* weights, float* weight_scales) {
  const int dimensions = task.layout.padded_head_size;
  SoftmaxRow rows[kAttentionRows];
  for (int i = 0, row = tile.first_row; i < tile.rows; ++i, ++row) {
    const bool is_empty = task.first[row] >= task.end[row];
    const int first = is_empty ? 0 : task.first[row], end = is_empty ? 0 : task.end[row];
    rows[i] = {scores + i * kScoreStride,
               task.partials + row * (dimensions + kPartialExtra) + dimensions,
               first,
               end,
               first / kAttentionColumns * kAttentionColumns,
               (end + kAttentionColumns - 1) / kAttentionColumns * kAttentionColumns,
               task.queries[(row + 1) * kQueryStride - 1]};
    rows[i].find_maximum(task.soft_cap);
  }
  for (int i = 0; i < tile.rows; ++i) rows[i].weigh(value_scales);
  for (int i = 0; i < tile.rows; ++i, weights += kWeightStride) {
    if (rows[i].to - rows[i].from < kSpanTokens) memset(weights, 0, kSpanTokens * sizeof(int16_t));
    rows[i].round(weights);
    weight_scales[i] = rows[i].scale;
  }
}

// An integer is never NaN, so a weight of zero hides any value.
template <int kRows, int kVectors, bool kFetches>
OCTAVO_NOINLINE void mix_integer_values(const ReadAhead& ahead, const PairTile& tile, const int16_t* weights,
                                        const float* weight_scales, int dimension) {
  const SpanTask& task = ahead.task;
  constexpr int kPagePairs = kPageTokens / 2, kBytes = kVectors * sizeof(Words);
  const size_t dimensions = task.layout.padded_head_size;
  Words sums[kRows][kVectors];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = splat_word(0);
  }
  weights += tile.first_page * kPageTokens;
  for (int page = tile.first_page; page < tile.end_page; ++page) {
    const uint8_t* values = task.pages[page] + task.layout.key_bytes + dimension * 4;
    const uint8_t* later = ahead.after_values(page) + dimension * 4;
    OCTAVO_KEEP_LOOP for (int pair = 0; pair < kPagePairs;
                          ++pair, values += dimensions * 4, later += dimensions * 4, weights += 2) {
      OCTAVO_UNROLL for (int byte = 0; byte < kBytes * kFetches; byte += 64) prefetch(later + byte);
      Words columns[kVectors];
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load_words(values + v * sizeof(Words));
      add_pairs(sums, columns, weights, kWeightStride * sizeof(int16_t));
    }
  }
  float* partials = task.partials + tile.first_row * (dimensions + kPartialExtra) + dimension;
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row, partials += dimensions + kPartialExtra) {
    const Floats scale = splat(weight_scales[row]);
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) store(partials + v * kLanes, to_floats(sums[row][v]) * scale);
  }
}

OCTAVO_INLINE void widen_value_scales(const ReadAhead& ahead, float* scales) {
  for (int key = ahead.first_page * kPageTokens; key < ahead.end_page * kPageTokens; key += kLanes) {
    const uint8_t* page = ahead.task.pages[key / kPageTokens];
    store(scales + key, load_bfloat16(token_scales(ahead.task.layout, page).values + key % kPageTokens));
  }
}

// More tiles would share each read of the keys and values, but their scores would leave the first-level cache.
constexpr int kTilesTogether = 2;

// The tiles meet a few keys, and then a few dimensions of the values, while those are in the first-level cache.
template <bool kFetches>
void attend_tiles(const ReadAhead& ahead, const PairTile* tiles, int count, float* value_scales) {
  const SpanTask& task = ahead.task;
  alignas(64) float scores[kTilesTogether][kAttentionRows * kScoreStride],
      weight_scales[kTilesTogether][kAttentionRows];
  alignas(64) int16_t weights[kTilesTogether][kAttentionRows * kWeightStride];
  const int from = tiles[0].first_page * kPageTokens, to = tiles[count - 1].end_page * kPageTokens;
  for (int key = from - from % kAttentionColumns; key < to; key += kAttentionColumns) {
    for (int i = 0; i < count; ++i) {
      const PairTile& tile = tiles[i];
      if (key + kAttentionColumns <= tile.first_page * kPageTokens || key >= tile.end_page * kPageTokens) continue;
      with_constant<kAttentionRows>(tile.rows, [&](auto rows) {
        score_integer_keys<decltype(rows)::value, kFetches>(ahead, task.queries + tile.first_row * kQueryStride, key,
                                                            scores[i]);
      });
    }
  }
  if constexpr (kFetches) widen_value_scales(ahead, value_scales);
  for (int i = 0; i < count; ++i) weigh_tile(task, tiles[i], value_scales, scores[i], weights[i], weight_scales[i]);
  for (int dimension = 0, columns; dimension < task.layout.padded_head_size; dimension += columns) {
    columns = dimension + kAttentionColumns <= task.layout.padded_head_size ? kAttentionColumns : 16;
    for (int i = 0; i < count; ++i) {
      with_constant<kAttentionRows>(tiles[i].rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value, kFewest = smaller(kAttentionVectors, 16 / kLanes);
        (columns == kAttentionColumns
             ? mix_integer_values<kRows, kAttentionVectors, kFetches>
             : mix_integer_values<kRows, kFewest, kFetches>)(ahead, tiles[i], weights[i], weight_scales[i], dimension);
      });
    }
  }
}

inline void attend_integer_span(const SpanTask& task) {
  PairTile tiles[(kSpanRows + kAttentionRows - 1) / kAttentionRows] = {};
  const int count = (task.rows + kAttentionRows - 1) / kAttentionRows;
  for (int i = 0; i < count; ++i) {
    const int row = task.rows * i / count, end = task.rows * (i + 1) / count;
    tiles[i] = {row, end - row, task.first[row] / kPageTokens, (task.end[end - 1] + kPageTokens - 1) / kPageTokens};
  }
  const ReadAhead ahead{task, tiles[0].first_page, tiles[count - 1].end_page};
  alignas(64) float value_scales[kSpanTokens];
  attend_tiles<true>(ahead, tiles, smaller(count, kTilesTogether), value_scales);
  for (int i = kTilesTogether; i < count; i += kTilesTogether) {
    attend_tiles<false>(ahead, tiles + i, smaller(count - i, kTilesTogether), value_scales);
  }
}

}  // namespace octavo::OCTAVO_ISA
