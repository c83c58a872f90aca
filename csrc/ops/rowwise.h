#pragma once

#include <memory>
#include <vector>

#include "runtime/op.h"

namespace octavo {

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // empty for none
  float epsilon;
  bool centers;  // a layer norm, and not an RMS norm

  int width() const { return int(weight.size()); }
  void apply(const Kernels& kernels, const float* input, float* output) const {
    kernels.norm(input, weight.data(), bias.empty() ? nullptr : bias.data(), epsilon, centers, width(), output);
  }
};

// x -> norm(x), or with `adds_residual`: (x, residual) -> (norm(x + residual), x + residual)
// In a row that is several times as wide as the norm, each run of that width is normalised by itself.
std::shared_ptr<Op> make_norm(Norm norm, bool adds_residual);

// positions -> for each token, the cosines and then the sines of position * frequency, times `scale`.
// A token has a position on each axis, and each frequency reads one axis.
std::shared_ptr<Op> make_rotary_angles(std::vector<float> frequencies, std::vector<int> axes, int axis_count,
                                       float scale);

// positions -> one column of 1 + strength * log(1 + position / period), the quotient rounded down
std::shared_ptr<Op> make_position_scales(float strength, int period);

// (positions, row numbers) -> the positions of those rows. A token has `axis_count` of them.
std::shared_ptr<Op> make_select_positions(int axis_count);

// x -> its columns from `start` to `end`
std::shared_ptr<Op> make_select_columns(int start, int end);

// (x, row numbers) -> those rows of x
std::shared_ptr<Op> make_select_rows();

// (x, row numbers, values) -> x with those rows replaced
std::shared_ptr<Op> make_replace_rows();

// x -> each `count` rows side by side
std::shared_ptr<Op> make_join_rows(int count);

}  // namespace octavo
