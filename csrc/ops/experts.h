#pragma once

#include <memory>
#include <vector>

#include "ops/linear.h"

namespace octavo {

struct Expert {
  Projection gate, up, down;
};

// (x, expert indices, weights) -> the weighted sum of each token's experts.
// The weights are [tokens, experts per token], with an index for each. A token names an expert at most once.
std::shared_ptr<Op> make_experts(std::vector<Expert> experts, Activation activation);
std::shared_ptr<Op> make_experts(std::vector<Expert> experts, ClampedSwiglu form);

}  // namespace octavo
