// LoRA: each row of a product may add a low-rank update of its own. Ops read this state as they run, so it changes
// only while the context is held.
#pragma once

#include <memory>
#include <vector>

#include "runtime/context.h"

namespace octavo {

// Which adapter's slot each row of a step takes.
class AdapterRows {
 public:
  struct Group {
    int slot;
    std::vector<int32_t> rows;  // ascending
  };

  explicit AdapterRows(int slot_count);

  // A slot or -1 for each row. An empty list gives no row an adapter, however many there are.
  void assign(const int32_t* slots, int row_count);

  int slot_count() const { return slot_count_; }
  int row_count() const { return row_count_; }
  const std::vector<Group>& groups() const { return groups_; }

 private:
  const int slot_count_;
  int row_count_ = 0;
  std::vector<Group> groups_;
};

// scale * up @ down, in the layouts of `Kernels::project_down` and `Kernels::project_up`.
class LowRank {
 public:
  // `down` is [rank][inputs], and `up` is [outputs][rank]. Stored is float, or uint16_t for the bits of float16.
  template <typename Stored>
  LowRank(Arena& arena, const Stored* down, const Stored* up, float scale, int rank, int outputs, int inputs);

  LowRankHalf down() const { return {down_, value_bytes_ == 2, rank}; }
  LowRankHalf up(int panel) const { return {up_ + panel * value_bytes_ * rank * kPanelWidth, value_bytes_ == 2, rank}; }

  const float scale;
  const int rank, outputs, inputs;

 private:
  const size_t value_bytes_;
  Bytes memory_;
  const uint8_t *down_, *up_;
};

// What each slot's adapter adds to one matrix.
class Updates {
 public:
  Updates(std::shared_ptr<const AdapterRows> rows, int outputs, int inputs);

  // Null if the slot's adapter leaves this matrix alone.
  void load(int slot, std::shared_ptr<const LowRank> update);

  const AdapterRows& rows() const { return *rows_; }
  const LowRank* in_slot(int slot) const { return slots_[slot].get(); }

  const int outputs, inputs;

 private:
  const std::shared_ptr<const AdapterRows> rows_;
  std::vector<std::shared_ptr<const LowRank>> slots_;
};

// The updates of one run of a linear op. All the tasks of `project_down` come before any `add_to_panel`.
class UpdatePass {
 public:
  // An entry for each of the op's projections, which is null if it takes no adapters.
  UpdatePass(Context& context, const std::vector<const Updates*>& projections, int rows);

  int task_count() const { return int(tasks_.size()); }
  void project_down(int task, const float* input) const;
  // `sums` is [end_row - first_row][kPanelWidth].
  void add_to_panel(int projection, int panel, int first_row, int end_row, float* sums) const;

 private:
  // The rows that take one update of one projection, whose narrow values start at `column`.
  struct Part {
    int projection;
    const LowRank* update;
    const int32_t *rows, *rows_end;
    size_t column;
  };

  const Kernels& kernels_;
  std::vector<Part> parts_, tasks_;
  // [rows][stride]
  float* narrow_ = nullptr;
  size_t stride_ = 0;
};

}  // namespace octavo
