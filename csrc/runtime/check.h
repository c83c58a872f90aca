#pragma once

#include <stdexcept>

namespace octavo {

// Shapes and indices are checked before a kernel starts, because a task may not throw.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace octavo
