#pragma once

#include "runtime/context.h"

namespace octavo {

// The bytes a second that the context's threads can read from memory: `bytes` of huge pages, in the fastest of several
// ways. It takes about `seconds`, and at least one pass of each way.
double read_bandwidth(Context& context, size_t bytes, double seconds);

}  // namespace octavo
