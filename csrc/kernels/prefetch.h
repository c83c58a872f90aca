// Keeps memory busy at an even pace while a panel is multiplied.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

struct Prefetch {
  const uint8_t* address;
  size_t step;

  OCTAVO_INLINE void next() {
    // Out of order, the fetches get a tenth less from memory on Zen 5.
    OCTAVO_FORGET(address);
    prefetch(address);
    address += step;
  }
};

// Each piece of a panel fetches its share of the panel's bytes, but further on, and so into the next panel.
class PanelPrefetch {
 public:
  // The first of a piece's `passes` reads all of its codes. Together they make that many fetches for each unit.
  OCTAVO_INLINE PanelPrefetch(const PanelTask& task, int piece_inputs, int passes, int fetches_per_unit)
      : unit_bytes_(divide_up(task.layout.bytes, task.layout.inputs / kInputUnit)),
        step_(divide_up(unit_bytes_, fetches_per_unit)),
        // The next panel's first piece reads from each of its planes.
        start_(task.panel + task.layout.codes_start + kLead +
               unit_bytes_ * (piece_inputs / kInputUnit) * (passes - 1) / passes) {}

  OCTAVO_INLINE Prefetch from(int input) const { return {start_ + input / kInputUnit * unit_bytes_, step_}; }

 private:
  // What memory delivers in a few times its latency.
  static constexpr size_t kLead = 4096;

  const size_t unit_bytes_, step_;
  const uint8_t* const start_;
};

}  // namespace octavo::OCTAVO_ISA
