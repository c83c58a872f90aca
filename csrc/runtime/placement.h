// Keeps threads and memory where the caller has chosen. Only Linux does, and only as far as the system allows.
#pragma once

#include <cstddef>
#include <vector>

namespace octavo {

// Where one thread runs.
struct Place {
  // The NUMA node that should hold its weights, or -1 to leave them to the system.
  int node = -1;
  // It may use any of these logical processors. Empty for all.
  std::vector<int> processors;
};

// Narrows this thread's affinity to those of the processors that it has, if there are any.
void bind_this_thread(const std::vector<int>& processors);
// Moves this thread to one of the processors, and leaves its affinity as it was: new threads and processes inherit it.
void move_this_thread(const std::vector<int>& processors);

// Asks that untouched pages come from the node while it has any. A memory policy that the user has set goes first.
void prefer_node(void* pages, size_t size, int node);

}  // namespace octavo
