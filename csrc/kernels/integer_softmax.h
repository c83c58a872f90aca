// Turns a tile's scores into the 16-bit weights of its values.
#pragma once

#include "kernels/integer_pages.h"

namespace octavo::OCTAVO_ISA {

// The padding keeps a tile's rows out of each other's sets in the cache.
constexpr int kScoreStride = kSpanTokens + 16, kWeightStride = kSpanTokens + 32;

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

}  // namespace octavo::OCTAVO_ISA
