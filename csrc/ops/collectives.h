#pragma once

#include <memory>
#include <vector>

#include "runtime/exchange.h"
#include "runtime/op.h"

namespace octavo {

// x -> the sum of every rank's x, added in the order of the ranks
std::shared_ptr<Op> make_sum_over(Exchange exchange);

// x -> every rank's x, side by side. Rank i's has widths[i] columns.
std::shared_ptr<Op> make_join_columns(Exchange exchange, std::vector<int> widths);

}  // namespace octavo
