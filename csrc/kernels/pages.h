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
inline void merge_partial(const float* partial, int padded_head_size, float* state) {
  const float* theirs = partial + padded_head_size;
  float* ours = state + padded_head_size;
  if (theirs[kPartialTotal] == 0) return;
  if (ours[kPartialTotal] == 0) {
    memcpy(state, partial, (padded_head_size + 2) * sizeof(float));
    return;
  }
  const float gap = ours[kPartialMaximum] - theirs[kPartialMaximum], shrink = expf(-fabsf(gap));
  const float our_factor = gap < 0 ? shrink : 1, their_factor = gap < 0 ? 1 : shrink;
  for (int i = 0; i < padded_head_size; i += kLanes) {
    store(state + i, multiply_add(load(partial + i), splat(their_factor), load(state + i) * splat(our_factor)));
  }
  ours[kPartialTotal] = ours[kPartialTotal] * our_factor + theirs[kPartialTotal] * their_factor;
  if (gap < 0) ours[kPartialMaximum] = theirs[kPartialMaximum];
}

}  // namespace octavo::OCTAVO_ISA
