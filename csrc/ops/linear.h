#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/projections.h"
#include "runtime/op.h"

namespace octavo {

// x -> activation of each projection of x, side by side. The projections may differ in encoding.
std::shared_ptr<Op> make_linear(std::vector<Projection> projections, Activation activation);

// x -> activation(gate(x)) * up(x)
std::shared_ptr<Op> make_gated_linear(Projection gate, Projection up, Activation activation);

// token ids -> their rows of the matrix, times `scale`.
// With `first_row`, the matrix is the slice of a table that starts there, and ids outside it give zeros.
std::shared_ptr<Op> make_embedding(std::shared_ptr<const Matrix> matrix, float scale, std::optional<int> first_row);

}  // namespace octavo
