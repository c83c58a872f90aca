#pragma once

#include <memory>
#include <vector>

#include "ops/linear.h"

namespace octavo {

struct Expert {
  Projection gate, up, down;
};

// (x, router logits) -> the sum of each token's best `top_count` experts, weighted by the router's softmax.
// With `normalizes`, the weights of the chosen ones add up to 1.
std::shared_ptr<Op> make_experts(std::vector<Expert> experts, Activation activation, int top_count, bool normalizes);

}  // namespace octavo
