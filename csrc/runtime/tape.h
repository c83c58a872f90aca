#pragma once

#include <memory>
#include <vector>

#include "runtime/op.h"

namespace octavo {

// A flat list of ops over numbered slots. The first slots are the caller's inputs; the tape owns the rest.
class Tape {
 public:
  Tape(int input_count, int slot_count);

  void append(std::shared_ptr<const Op> op, std::vector<int> input_slots, std::vector<int> output_slots);
  void run(Context& context, const Inputs& inputs);

  // Holds its value until the next run.
  std::shared_ptr<Buffer> slot(int index) const;
  // Empties the slots, and gives their memory back.
  void release_scratch();
  void poison();

 private:
  struct Entry {
    std::shared_ptr<const Op> op;
    std::vector<int> input_slots;
    Inputs inputs;
    Outputs outputs;
  };

  const int input_count_;
  std::vector<std::shared_ptr<Buffer>> owned_;
  std::vector<Entry> entries_;
};

}  // namespace octavo
