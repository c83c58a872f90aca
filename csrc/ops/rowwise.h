#pragma once

#include <memory>
#include <vector>

#include "runtime/op.h"

namespace octavo {

// x -> norm(x), or with `adds_residual`: (x, residual) -> (norm(x + residual), x + residual)
std::shared_ptr<Op> make_rms_norm(std::vector<float> weight, float epsilon, bool adds_residual);

// positions -> for each, the cosines and then the sines of position * frequency, times `scale`
std::shared_ptr<Op> make_rotary_angles(std::vector<float> frequencies, float scale);

// (x, row numbers) -> those rows of x
std::shared_ptr<Op> make_select_rows();

}  // namespace octavo
