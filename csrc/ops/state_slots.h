#pragma once

#include <vector>

#include "runtime/buffer.h"

namespace octavo {

// One sequence's rows of a step, and its `StateUse` of ops/interface.py.
struct StateChunk {
  int first_row, rows;
  const float* source;  // null to start empty
  float* destination;   // null for padding
  int accepted_count, draft_count;
};

// One layer's recurrent states. Memory is committed as slots are first written.
class StateSlots {
 public:
  StateSlots(size_t slot_bytes, int max_drafts);

  void allocate(int slot_count);
  // Checks a step of `rows` tokens, and notes how many drafts each destination will keep.
  std::vector<StateChunk> begin_step(int rows, const Buffer& query_starts, const Buffer& uses);
  // For a slot that was filled from outside: how many drafts lie beside its state.
  void set_draft_count(int slot, int count);

  int slot_count() const { return int(kept_drafts_.size()); }
  const Bytes& memory() const { return memory_; }

  const size_t slot_floats;
  const int max_drafts;

 private:
  float* slot(int index) const {
    return index < 0 ? nullptr : reinterpret_cast<float*>(memory_.get()) + index * slot_floats;
  }

  Bytes memory_;
  std::vector<int> kept_drafts_;
};

}  // namespace octavo
