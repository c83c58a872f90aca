#include "runtime/panel_memory.h"

#include <climits>

namespace octavo {

WeightArenas::WeightArenas(const std::vector<Place>& places) {
  for (size_t thread = 1; thread < places.size(); ++thread) {
    if (places[thread].node == places[thread - 1].node) continue;
    arenas_.emplace_back(places[thread - 1].node);
    end_threads_.push_back(int(thread));
  }
  arenas_.emplace_back(places.empty() ? -1 : places.back().node);
  end_threads_.push_back(INT_MAX);
}

PanelMemory WeightArenas::allocate(ThreadPool& pool, int panel_count, size_t panel_bytes) {
  PanelMemory memory;
  memory.panel_bytes_ = panel_bytes;
  int end = 0;
  for (size_t node = 0; node < arenas_.size(); ++node) {
    const int first = end;
    while (end < panel_count && pool.owner_of(end, panel_count) < end_threads_[node]) ++end;
    if (node > 0) memory.earlier_.push_back(std::move(memory.last_));
    memory.last_ = {end > first ? arenas_[node].allocate((end - first) * panel_bytes) : nullptr, first};
    if (end == panel_count) break;
  }
  // With several nodes, the first touch may be what places a page.
  if (arenas_.size() == 1) arenas_[0].commit_ahead(pool);
  return memory;
}

}  // namespace octavo
