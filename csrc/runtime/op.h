#pragma once

#include <vector>

#include "runtime/buffer.h"
#include "runtime/context.h"

namespace octavo {

using Inputs = std::vector<const Buffer*>;
using Outputs = std::vector<Buffer*>;

// One coarse operation with its weights bound. It holds no activations, so a tape and an eager call
// run the very same code.
class Op {
 public:
  Op(const char* name, int input_count, int output_count)
      : name(name), input_count(input_count), output_count(output_count) {}
  virtual ~Op() = default;

  // No output is also an input.
  virtual void run(Context& context, const Inputs& inputs, const Outputs& outputs) const = 0;

  const char* const name;
  const int input_count, output_count;
};

}  // namespace octavo
