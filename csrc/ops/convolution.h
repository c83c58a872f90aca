#pragma once

#include <memory>
#include <vector>

#include "ops/state_slots.h"
#include "runtime/op.h"

namespace octavo {

// (x, query starts, state uses) -> the activation of a causal convolution over tokens, of each channel by itself.
// `weights` is [channels][width], with the token's own factor last. `bias` is empty for none.
// A slot holds the last width - 1 inputs that stay, and then those of the draft tokens.
std::shared_ptr<Op> make_convolution(std::shared_ptr<StateSlots> slots, int channels, int width,
                                     const std::vector<float>& weights, std::vector<float> bias, Activation activation);

}  // namespace octavo
