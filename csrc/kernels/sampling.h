// Passes over a row of logits.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

inline bool all_finite(const float* values, int count) {
  // Zero times anything but a finite number is NaN.
  Floats zeros = splat(0);
  for (int i = 0; i < count; i += kLanes) zeros = zeros + load_up_to(values + i, count - i) * splat(0);
  return sum_lanes(zeros) == 0;
}

inline float maximum(const float* values, int count) {
  Floats best = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) best = max(best, load_up_to(values + i, count - i, -kInfinity));
  return max_lane(best);
}

inline int select_at_least(const float* values, int count, float threshold, int base, int32_t* indices) {
  int found = 0;
  for (int i = 0; i < count; i += kLanes) {
    unsigned lanes = lanes_at_least(load_up_to(values + i, count - i, NAN), splat(threshold));
    for (int index = base + i; lanes != 0; lanes >>= 1, ++index) {
      indices[found] = index;
      found += lanes & 1;
    }
  }
  return found;
}

inline double exponentiate(const float* values, int count, float shift, float factor, float* output) {
  // Short float32 sums, added in float64, keep a long tail of tiny terms.
  constexpr int kRun = 256;
  double total = 0;
  for (int run = 0; run < count; run += kRun) {
    Floats sums = splat(0);
    for (int i = run; i < smaller(count, run + kRun); i += kLanes) {
      const Floats terms = exp((load_up_to(values + i, count - i, -kInfinity) - splat(shift)) * splat(factor));
      store_up_to(output + i, count - i, terms);
      sums = sums + terms;
    }
    total += sum_lanes(sums);
  }
  return total;
}

}  // namespace octavo::OCTAVO_ISA
