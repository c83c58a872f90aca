// The definitions that the ops are compared with, in float64. They share no code with the kernels.
#pragma once

#include "ops/rowwise.h"
#include "tests/tables.h"

namespace octavo::tests {

struct FloatFormat {
  int exponent_bits, mantissa_bits;
  double largest;

  int bytes() const { return (1 + exponent_bits + mantissa_bits) / 8; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  // Infinity and NaN come out as magnitudes above `largest`.
  double decode(uint32_t code) const {
    const int exponent = int(code >> mantissa_bits & ((1u << exponent_bits) - 1));
    const double mantissa = (code & ((1u << mantissa_bits) - 1)) + (exponent > 0 ? 1u << mantissa_bits : 0);
    const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - bias() - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) & 1 ? -magnitude : magnitude;
  }
  double nearest(double value) const {
    if (value == 0) return 0;
    const double step = std::ldexp(1, std::max(std::ilogb(value), 1 - bias()) - mantissa_bits);
    return std::clamp(std::nearbyint(value / step) * step, -largest, largest);
  }
  // Of a magnitude in [1/8, 2).
  uint32_t random_code(Random& random) const {
    const uint32_t sign = random.below(2), exponent = bias() - random.below(4);
    return (sign << exponent_bits | exponent) << mantissa_bits | random.below(1 << mantissa_bits);
  }
};

constexpr FloatFormat kSingle{8, 23, 0x1.fffffep127}, kHalf{5, 10, 65504}, kBrain{8, 7, 0x1.fep127};
constexpr FloatFormat kE4m3{4, 3, 448}, kE5m2{5, 2, 57344};

inline double activated(double x, Activation activation) {
  switch (activation) {
    case Activation::kIdentity:
      break;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGelu:
      return x / 2 * (1 + std::erf(x / std::sqrt(2.)));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::acos(-1.)) * (x + 0.044715 * x * x * x)));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kRelu:
      return std::max(x, 0.);
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
  }
  return x;
}

inline Numbers softmax(Numbers values) {
  const double best = *std::max_element(values.begin(), values.end());
  double total = 0;
  for (double& value : values) total += value = std::exp(value - best);
  for (double& value : values) value /= total;
  return values;
}

// The indices from the largest value down, the lowest first among equals.
inline Integers ranking(const Numbers& values) {
  Integers order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return values[a] > values[b]; });
  return order;
}

inline Numbers normalized(Numbers values, const Norm& norm) {
  const double mean = norm.centers ? std::accumulate(values.begin(), values.end(), 0.) / norm.width() : 0;
  double squares = 0;
  for (double value : values) squares += (value - mean) * (value - mean);
  const double deviation = std::sqrt(squares / norm.width() + norm.epsilon);
  for (int i = 0; i < norm.width(); ++i) {
    values[i] = (values[i] - mean) / deviation * norm.weight[i] + (norm.bias.empty() ? 0 : norm.bias[i]);
  }
  return values;
}

}  // namespace octavo::tests
