#pragma once

#include <string>
#include <vector>

#include "kernels/table.h"

namespace octavo {

// Those that this build has and this CPU can run, best first.
std::vector<std::string> usable_instruction_sets();

// AMD and Intel have different kernels for avx512. So that either can test both, this also takes
// "avx512_of_other_vendor".
const Kernels& kernels_for(const std::string& instruction_set);

}  // namespace octavo
