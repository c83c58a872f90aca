#pragma once

#include <memory>

#include "runtime/op.h"

namespace octavo {

// (x, y) -> x + y
std::shared_ptr<Op> make_add();

// (gates, x) -> activation(gates) * x. With fewer gates than columns, each gate serves an equal run of them.
std::shared_ptr<Op> make_multiply(Activation activation);

// x -> factor * x
std::shared_ptr<Op> make_scale(float factor);

// x -> x held within [low, high]
std::shared_ptr<Op> make_clamp(float low, float high);

// x -> limit * tanh(x / limit)
std::shared_ptr<Op> make_soft_cap(float limit);

}  // namespace octavo
