#pragma once

#include <memory>
#include <vector>

#include "runtime/op.h"

namespace octavo {

// As `RouterSpec` of ops/interface.py.
struct RouterOptions {
  int expert_count, top_count;
  bool normalizes;
  bool uses_sigmoid = false;
  double epsilon = 0;
  int group_count = 1, top_group_count = 1;
};

// (router logits) -> the indices of each token's best experts, and their weights.
// An expert's `bias` is added to its score for the choice alone, and its entry of `scales` multiplies its weight.
// Either may be empty. A token with a logit that is not finite gets weights of NaN.
std::shared_ptr<Op> make_router(const RouterOptions& options, std::vector<float> bias = {},
                                std::vector<float> scales = {});

}  // namespace octavo
