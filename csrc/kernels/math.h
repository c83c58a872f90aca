// Functions of whole vectors, over any vector layer.
#pragma once

#include "kernels/table.h"
#include OCTAVO_VECTOR

namespace octavo::OCTAVO_ISA {

constexpr int kPanelVectors = kPanelWidth / kLanes;

// Reads min(count, kLanes) values. A row's tail takes the same arithmetic as the rest of it.
OCTAVO_INLINE Floats load_up_to(const float* source, int count, float fill = 0) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? source[i] : fill;
  return load(lanes);
}

OCTAVO_INLINE void store_up_to(float* target, int count, Floats values) {
  if (count >= kLanes) return store(target, values);
  float lanes[kLanes];
  store(lanes, values);
  for (int i = 0; i < count; ++i) target[i] = lanes[i];
}

OCTAVO_INLINE Floats clamp(Floats values, float limit) { return min(splat(limit), max(splat(-limit), values)); }
OCTAVO_INLINE Floats abs(Floats values) { return max(splat(0) - values, values); }

// Within 3 units in the last place. Exactly 1 at zero, and exactly 0 from -88 down.
OCTAVO_INLINE Floats exp(Floats x) {
  x = clamp(x, 88);
  const Floats whole = round_to_even(x * splat(1.44269504f));
  // ln 2 in two parts, the first of them so short that its product is exact.
  Floats rest = multiply_add(whole, splat(-0.693359375f), x);
  rest = multiply_add(whole, splat(2.12194440e-4f), rest);
  Floats series = splat(1.f / 720);
  series = multiply_add(series, rest, splat(1.f / 120));
  series = multiply_add(series, rest, splat(1.f / 24));
  series = multiply_add(series, rest, splat(1.f / 6));
  series = multiply_add(series, rest, splat(0.5f));
  series = multiply_add(series, rest, splat(1));
  series = multiply_add(series, rest, splat(1));
  return series * power_of_two(whole);
}

// x * sigmoid(gate)
OCTAVO_INLINE Floats gated(Floats x, Floats gate) { return x / (splat(1) + exp(splat(0) - gate)); }

OCTAVO_INLINE Floats soft_cap(Floats x, float cap) {
  return splat(cap) - splat(2 * cap) / (exp(x * splat(2 / cap)) + splat(1));
}

// x times the normal distribution function, through formula 7.1.26 of Abramowitz and Stegun.
OCTAVO_INLINE Floats gelu(Floats x) {
  const Floats magnitude = abs(x);
  const Floats t = splat(1) / multiply_add(magnitude, splat(0.3275911f * 0.70710678f), splat(1));
  Floats series = splat(1.061405429f);
  series = multiply_add(series, t, splat(-1.453152027f));
  series = multiply_add(series, t, splat(1.421413741f));
  series = multiply_add(series, t, splat(-0.284496736f));
  series = multiply_add(series, t, splat(0.254829592f));
  const Floats tail = series * t * exp(x * x * splat(-0.5f)) * splat(0.5f);
  return max(splat(0), x) - magnitude * tail;
}

OCTAVO_INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kIdentity:
      break;
    case Activation::kSilu:
      return gated(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gated(x, x * multiply_add(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case Activation::kQuickGelu:
      return gated(x, x * splat(1.702f));
    case Activation::kRelu:
      return max(splat(0), x);
    case Activation::kSigmoid:
      return gated(splat(1), x);
  }
  return x;
}

}  // namespace octavo::OCTAVO_ISA
