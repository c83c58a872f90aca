#include "runtime/tape.h"

#include <algorithm>

namespace octavo {

Tape::Tape(int input_count, int slot_count) : input_count_(input_count) {
  require(input_count >= 0 && slot_count >= input_count, "a tape has a slot for each input");
  for (int index = input_count; index < slot_count; ++index) owned_.push_back(std::make_shared<Buffer>());
}

std::shared_ptr<Buffer> Tape::slot(int index) const {
  require(index >= input_count_ && index - input_count_ < int(owned_.size()), "the tape owns no such slot");
  return owned_[index - input_count_];
}

void Tape::append(std::shared_ptr<const Op> op, std::vector<int> input_slots, std::vector<int> output_slots) {
  require(int(input_slots.size()) == op->input_count && int(output_slots.size()) == op->output_count,
          "wrong number of buffers for this op");
  Entry entry{std::move(op), input_slots, {}, {}};
  for (int index : input_slots) {
    entry.inputs.push_back(index >= 0 && index < input_count_ ? nullptr : slot(index).get());
  }
  for (int index : output_slots) {
    require(std::count(input_slots.begin(), input_slots.end(), index) == 0 &&
                std::count(output_slots.begin(), output_slots.end(), index) == 1,
            "an op's output needs a slot of its own");
    entry.outputs.push_back(slot(index).get());
  }
  entries_.push_back(std::move(entry));
}

void Tape::run(Context& context, const Inputs& inputs) {
  require(int(inputs.size()) == input_count_, "wrong number of inputs for this tape");
  for (const Buffer* input : inputs) {
    require(input != nullptr, "a tape's input is missing");
    for (const auto& buffer : owned_) require(input != buffer.get(), "a tape cannot read its own result");
  }
  context.clock.start();
  for (Entry& entry : entries_) {
    for (size_t i = 0; i < entry.inputs.size(); ++i) {
      if (entry.input_slots[i] < input_count_) entry.inputs[i] = inputs[entry.input_slots[i]];
    }
    entry.op->run(context, entry.inputs, entry.outputs);
    context.clock.charge(entry.op->name);
  }
}

void Tape::release_scratch() {
  for (const auto& buffer : owned_) *buffer = {};
}

void Tape::poison() {
  for (const auto& buffer : owned_) buffer->poison();
}

}  // namespace octavo
