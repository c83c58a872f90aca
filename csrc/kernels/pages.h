// What the kernels of every cache type share.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Six rows of sums fill three quarters of the registers.
constexpr int kAttentionRows = 6;
constexpr int kAttentionVectors = kRegisters / 8;
constexpr int kAttentionColumns = kAttentionVectors * kLanes;

// Memory is read in the order keys, values, the next span's keys. This gives what comes kPagesAhead
// half-pages after the given one.
struct ReadAhead {
  const SpanTask& task;
  int first_page, end_page;

  OCTAVO_INLINE const uint8_t* after_values(int page) const {
    page += kPagesAhead;
    return page < end_page ? task.pages[page] + task.layout.key_bytes : task.pages[kSpanPages + (page - end_page)];
  }
  OCTAVO_INLINE const uint8_t* after_keys(int page) const {
    page += kPagesAhead;
    if (page < end_page) return task.pages[page];
    return task.pages[smaller(first_page + (page - end_page), end_page - 1)] + task.layout.key_bytes;
  }
};

OCTAVO_INLINE const TokenScales& token_scales(const PageLayout& layout, const uint8_t* page) {
  return *reinterpret_cast<const TokenScales*>(page + layout.key_bytes + layout.value_bytes);
}

// A state whose total is zero is empty, and its sums are not read.
inline void merge_partials(const float* partials, int rows, int padded_head_size, float* states) {
  const int stride = padded_head_size + kPartialExtra;
  alignas(64) float gaps[kSpanRows] = {}, shrinks[kSpanRows];
  static_assert(kSpanRows % kLanes == 0);
  for (int row = 0, at = padded_head_size + kPartialMaximum; row < rows; ++row, at += stride) {
    gaps[row] = states[at] - partials[at];
  }
  for (int row = 0; row < rows; row += kLanes) store(shrinks + row, exp(splat(0) - abs(load(gaps + row))));
  for (int row = 0; row < rows; ++row, partials += stride, states += stride) {
    const float* theirs = partials + padded_head_size;
    float* ours = states + padded_head_size;
    if (theirs[kPartialTotal] == 0) continue;
    if (ours[kPartialTotal] == 0) {
      memcpy(states, partials, (padded_head_size + 2) * sizeof(float));
      continue;
    }
    // Which is larger cannot be predicted, so it is an index and not a branch.
    const int is_lower = gaps[row] < 0;
    const float factors[2] = {1, shrinks[row]}, maxima[2] = {ours[kPartialMaximum], theirs[kPartialMaximum]};
    const float our_factor = factors[is_lower], their_factor = factors[1 - is_lower];
    for (int i = 0; i < padded_head_size; i += kLanes) {
      store(states + i, multiply_add(load(partials + i), splat(their_factor), load(states + i) * splat(our_factor)));
    }
    ours[kPartialTotal] = ours[kPartialTotal] * our_factor + theirs[kPartialTotal] * their_factor;
    ours[kPartialMaximum] = maxima[is_lower];
  }
}

}  // namespace octavo::OCTAVO_ISA
