#pragma once

#include <memory>
#include <vector>

#include "ops/state_slots.h"
#include "runtime/op.h"

namespace octavo {

// As `DeltaRuleSpec` of ops/interface.py.
struct DeltaRuleShape {
  int key_heads, value_heads, key_size, value_size;
  bool cycles_key_heads;
};

// (queries, keys and values side by side; gates; query starts; state uses) -> the outputs of the gated delta rule.
// A slot holds each head's state, and then for each head and draft token its key, value, beta and decay.
std::shared_ptr<Op> make_delta_rule(std::shared_ptr<StateSlots> slots, const DeltaRuleShape& shape,
                                    std::vector<float> decay_rates, std::vector<float> step_bias);

}  // namespace octavo
