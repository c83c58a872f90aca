// Work on one row at a time.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

inline void finish_panel(const float* sums, const float* bias, Activation activation, const float* factors,
                         const float* factor_bias, int rows, int columns, float* output, size_t output_stride) {
  const auto biased = [](const float* values, const float* offsets, int row, int column) {
    const Floats plain = load(values + row * kPanelWidth + column);
    return offsets ? plain + load(offsets + column) : plain;
  };
  for (int row = 0; row < rows; ++row, output += output_stride) {
    // For the next panel. No CPU foresees a stride this long, and stores would miss the cache one after another.
    for (int column = kPanelWidth; column < 2 * kPanelWidth; column += 16) prefetch(output + column);
    for (int column = 0; column < columns; column += kLanes) {
      Floats result = activate(biased(sums, bias, row, column), activation);
      if (factors) result = result * biased(factors, factor_bias, row, column);
      store_up_to(output + column, columns - column, result);
    }
  }
}

inline void add(const float* left, const float* right, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    store_up_to(output + i, width - i, load_up_to(left + i, width - i) + load_up_to(right + i, width - i));
  }
}

inline void scale(const float* input, float factor, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    store_up_to(output + i, width - i, load_up_to(input + i, width - i) * splat(factor));
  }
}

inline void add_scaled(const float* input, float factor, int width, float* sums) {
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    store_up_to(sums + i, count,
                multiply_add(load_up_to(input + i, count), splat(factor), load_up_to(sums + i, count)));
  }
}

inline void multiply(const float* gates, Activation activation, const float* factors, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats activated = activate(load_up_to(gates + i, width - i), activation);
    store_up_to(output + i, width - i, factors ? activated * load_up_to(factors + i, width - i) : activated);
  }
}

inline void clamped_swiglu(const float* gates, const float* ups, ClampedSwiglu form, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats gate = min(splat(form.limit), load_up_to(gates + i, width - i));
    const Floats up = clamp(load_up_to(ups + i, width - i), form.limit);
    store_up_to(output + i, width - i, gated(gate, gate * splat(form.alpha)) * (up + splat(1)));
  }
}

inline void clamp_between(const float* input, float low, float high, int width, float* output) {
  for (int i = 0; i < width; i += kLanes) {
    store_up_to(output + i, width - i, min(splat(high), max(splat(low), load_up_to(input + i, width - i))));
  }
}

inline void cap(const float* input, float limit, int width, float* output) {
  for (int i = 0; i < width; i += kLanes)
    store_up_to(output + i, width - i, soft_cap(load_up_to(input + i, width - i), limit));
}

inline void norm(const float* input, const float* weight, const float* bias, float epsilon, bool centers, int width,
                 float* output) {
  Floats sums = splat(0), squares = splat(0);
  for (int i = 0; centers && i < width; i += kLanes) sums = sums + load_up_to(input + i, width - i);
  const float mean = centers ? sum_lanes(sums) / float(width) : 0;
  for (int i = 0; i < width; i += kLanes) {
    const Floats values = load_up_to(input + i, width - i, mean) - splat(mean);
    squares = multiply_add(values, values, squares);
  }
  const Floats factor = splat(1 / sqrtf(sum_lanes(squares) / float(width) + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    const Floats scaled = (load_up_to(input + i, count) - splat(mean)) * factor * load_up_to(weight + i, count);
    store_up_to(output + i, count, bias ? scaled + load_up_to(bias + i, count) : scaled);
  }
}

// Dimension i turns with dimension i + pairs. Any after those are copied.
inline void rotate(const float* input, const float* angles, int pairs, int width, float* output) {
  for (int i = 0; i < pairs; i += kLanes) {
    const int count = pairs - i;
    const Floats cosine = load_up_to(angles + i, count), sine = load_up_to(angles + pairs + i, count);
    const Floats first = load_up_to(input + i, count), second = load_up_to(input + pairs + i, count);
    store_up_to(output + i, count, first * cosine - second * sine);
    store_up_to(output + pairs + i, count, second * cosine + first * sine);
  }
  for (int i = 2 * pairs; i < width; ++i) output[i] = input[i];
}

}  // namespace octavo::OCTAVO_ISA
