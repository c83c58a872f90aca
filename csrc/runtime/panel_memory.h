#pragma once

#include <vector>

#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace octavo {

// The zeroed panels of one matrix. Each lies on the NUMA node of the thread that has it in a job over all of them.
// Panels are contiguous only within a node.
class PanelMemory {
 public:
  // Also takes the count of panels, which gives the end of the last one.
  uint8_t* start(int panel) const {
    const Part& part = panel < last_.first_panel ? earlier_[part_of(panel)] : last_;
    return part.memory.get() + (panel - part.first_panel) * panel_bytes_;
  }
  // Counts the nodes in the order of their threads. A job over several matrices should be sorted by it.
  int part_of(int panel) const {
    if (panel >= last_.first_panel) return int(earlier_.size());
    int part = int(earlier_.size()) - 1;
    while (panel < earlier_[part].first_panel) --part;
    return part;
  }

 private:
  friend class WeightArenas;
  struct Part {
    Bytes memory;
    int first_panel = 0;
  };

  size_t panel_bytes_ = 0;
  Part last_;
  std::vector<Part> earlier_;
};

// Each node has an arena of its own. A matrix is often smaller than two huge pages, so one stretch of memory could
// not be divided among nodes without giving them up.
class WeightArenas {
 public:
  explicit WeightArenas(const std::vector<Place>& places);

  PanelMemory allocate(ThreadPool& pool, int panel_count, size_t panel_bytes);

 private:
  std::vector<Arena> arenas_;
  // For each arena, the thread after its last.
  std::vector<int> end_threads_;
};

}  // namespace octavo
