#pragma once

#include <memory>
#include <vector>

#include "ops/matrix.h"
#include "runtime/op.h"

namespace octavo {

struct Projection {
  std::shared_ptr<const Matrix> matrix;
  std::vector<float> bias;  // empty for none
};

// x -> activation of each projection of x, side by side. The projections may differ in encoding.
std::shared_ptr<Op> make_linear(std::vector<Projection> projections, Activation activation);

// x -> activation(gate(x)) * up(x)
std::shared_ptr<Op> make_gated_linear(Projection gate, Projection up, Activation activation);

// token ids -> their rows of the matrix, times `scale`
std::shared_ptr<Op> make_embedding(std::shared_ptr<const Matrix> matrix, float scale);

}  // namespace octavo
