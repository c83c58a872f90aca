// Attention over one span of keys in 16-bit integers, which x86 multiplies at twice the rate of floats. Integer sums
// are exact, and a row's weights are rounded by a scale that depends on that row alone. Prefill and decode therefore
// give the same bits.
#pragma once

#include "kernels/integer_softmax.h"

namespace octavo::OCTAVO_ISA {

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
// The first tiles of a span do the prefetching, and widen `value_scales` for the others once those have arrived.
template <bool kAreFirst>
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
        score_integer_keys<decltype(rows)::value, kAreFirst>(ahead, task.queries + tile.first_row * kQueryStride, key,
                                                             scores[i]);
      });
    }
  }
  if constexpr (kAreFirst) widen_value_scales(ahead, value_scales);
  for (int i = 0; i < count; ++i) weigh_tile(task, tiles[i], value_scales, scores[i], weights[i], weight_scales[i]);
  for (int dimension = 0, columns; dimension < task.layout.padded_head_size; dimension += columns) {
    columns = dimension + kAttentionColumns <= task.layout.padded_head_size ? kAttentionColumns : 16;
    for (int i = 0; i < count; ++i) {
      with_constant<kAttentionRows>(tiles[i].rows, [&](auto rows) {
        constexpr int kRows = decltype(rows)::value, kFewest = smaller(kAttentionVectors, 16 / kLanes);
        (columns == kAttentionColumns
             ? mix_integer_values<kRows, kAttentionVectors, kAreFirst>
             : mix_integer_values<kRows, kFewest, kAreFirst>)(ahead, tiles[i], weights[i], weight_scales[i], dimension);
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
