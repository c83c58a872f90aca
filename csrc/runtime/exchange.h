#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/memory.h"

namespace octavo {

// Passes floats among the ranks of one machine, through memory that they all map. In a round, each rank fills
// its slot, meets the others, and reads theirs.
//
// A rank has two slots and takes them in turn, so one meeting a round is enough: it can come back to a slot only
// after the meeting in between, and nobody comes to that before having read. All state is in the shared memory,
// so a rank may have many copies of this, and use one at a time.
class Exchange {
 public:
  // The memory starts as zeros.
  Exchange(Bytes memory, size_t bytes, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t slot_floats() const { return slot_floats_; }

  uint64_t next_round() const;
  float* slot(uint64_t round, int rank) const;
  // Returns when every rank has filled its slot, and throws in all of them if their shapes differ. There is no time
  // limit: whoever started the ranks ends them all when one dies.
  void meet(uint64_t round, int rows, int width) const;

 private:
  struct alignas(64) Header {
    std::atomic<uint64_t> rounds_filled;
    uint64_t shapes[2];
  };

  Header& header(int rank) const;

  Bytes memory_;
  int rank_, size_;
  size_t slot_floats_;
};

}  // namespace octavo
