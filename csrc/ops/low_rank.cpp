#include "ops/low_rank.h"

namespace octavo {
namespace {

constexpr int kCacheLine = 64;
constexpr int kRowsPerTask = 32;

}  // namespace

AdapterRows::AdapterRows(int slot_count) : slot_count_(slot_count) { require(slot_count > 0, "adapters need a slot"); }

void AdapterRows::assign(const int32_t* slots, int row_count) {
  std::vector<std::vector<int32_t>> rows(slot_count_);
  for (int row = 0; row < row_count; ++row) {
    require(slots[row] >= -1 && slots[row] < slot_count_, "there is no such adapter slot");
    if (slots[row] >= 0) rows[slots[row]].push_back(row);
  }
  row_count_ = row_count;
  groups_.clear();
  for (int slot = 0; slot < slot_count_; ++slot) {
    if (!rows[slot].empty()) groups_.push_back({slot, std::move(rows[slot])});
  }
}

template <typename Stored>
LowRank::LowRank(Arena& arena, const Stored* down, const Stored* up, float scale, int rank, int outputs, int inputs)
    : scale(scale), rank(rank), outputs(outputs), inputs(inputs), value_bytes_(sizeof(Stored)) {
  require(rank > 0 && outputs > 0 && inputs > 0, "an update cannot be empty");
  const size_t width = round_up(inputs, kDownLine), down_count = round_up(rank, kRankUnit) * width;
  const size_t count = down_count + size_t(round_up(outputs, kPanelWidth)) * rank;
  memory_ = arena.allocate(count * sizeof(Stored));
  Stored* packed_down = reinterpret_cast<Stored*>(memory_.get());
  Stored* packed_up = packed_down + down_count;
  down_ = reinterpret_cast<const uint8_t*>(packed_down);
  up_ = reinterpret_cast<const uint8_t*>(packed_up);
  for (int r = 0; r < rank; ++r) {
    Stored* target = packed_down + (r - r % kRankUnit) * width + r % kRankUnit * kDownLine;
    for (int i = 0; i < inputs; i += kDownLine) {
      std::copy_n(down + size_t(r) * inputs + i, std::min(kDownLine, inputs - i), target + size_t(i) * kRankUnit);
    }
  }
  for (size_t output = 0; output < size_t(outputs); ++output) {
    Stored* target = packed_up + (output - output % kPanelWidth) * rank + output % kPanelWidth;
    for (int r = 0; r < rank; ++r) target[r * kPanelWidth] = up[output * rank + r];
  }
}

template LowRank::LowRank(Arena&, const float*, const float*, float, int, int, int);
template LowRank::LowRank(Arena&, const uint16_t*, const uint16_t*, float, int, int, int);

Updates::Updates(std::shared_ptr<const AdapterRows> rows, int outputs, int inputs)
    : outputs(outputs), inputs(inputs), rows_(std::move(rows)), slots_(rows_->slot_count()) {}

void Updates::load(int slot, std::shared_ptr<const LowRank> update) {
  require(slot >= 0 && slot < int(slots_.size()), "there is no such adapter slot");
  require(!update || (update->outputs == outputs && update->inputs == inputs), "an update does not match its matrix");
  slots_[slot] = std::move(update);
}

UpdatePass::UpdatePass(Context& context, const std::vector<const Updates*>& projections, int rows)
    : kernels_(context.kernels) {
  for (int projection = 0; projection < int(projections.size()); ++projection) {
    const Updates* updates = projections[projection];
    if (updates == nullptr) continue;
    int largest_rank = 0;
    for (const AdapterRows::Group& group : updates->rows().groups()) {
      require(updates->rows().row_count() == rows, "each row needs an adapter slot");
      const LowRank* update = updates->in_slot(group.slot);
      if (update == nullptr) continue;
      const int32_t* own = group.rows.data();
      const int count = int(group.rows.size());
      parts_.push_back({projection, update, own, own + count, stride_});
      for (int first = 0; first < count; first += kRowsPerTask) {
        tasks_.push_back({projection, update, own + first, own + std::min(count, first + kRowsPerTask), stride_});
      }
      largest_rank = std::max(largest_rank, update->rank);
    }
    // Whole lines, so that no two tasks write to one.
    stride_ += round_up(largest_rank, kCacheLine / int(sizeof(float)));
  }
  if (stride_ > 0) narrow_ = context.low_rank_scratch.reserve<float>(rows * stride_);
}

void UpdatePass::project_down(int task, const float* input) const {
  const Part& part = tasks_[task];
  kernels_.project_down(part.update->down(), part.update->scale, input, part.update->inputs, part.rows,
                        int(part.rows_end - part.rows), narrow_ + part.column, stride_);
}

void UpdatePass::add_to_panel(int projection, int panel, int first_row, int end_row, float* sums) const {
  for (const Part& part : parts_) {
    if (part.projection != projection) continue;
    const int32_t* first = std::lower_bound(part.rows, part.rows_end, first_row);
    const int count = int(std::lower_bound(first, part.rows_end, end_row) - first);
    kernels_.project_up(part.update->up(panel), narrow_ + part.column, stride_, first, count, first_row, sums);
  }
}

}  // namespace octavo
