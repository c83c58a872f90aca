#pragma once

#include <memory>

#include "runtime/op.h"

namespace octavo {

// (router logits) -> the indices of each token's best `top_count` experts, and their weights from the softmax.
// With `normalizes`, a token's weights add up to 1. A token with a logit that is not finite gets weights of NaN.
std::shared_ptr<Op> make_router(int expert_count, int top_count, bool normalizes);

}  // namespace octavo
