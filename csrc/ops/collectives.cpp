#include "ops/collectives.h"

namespace octavo {
namespace {

// A task's sums stay in the first cache while each rank's part is added.
constexpr size_t kFloatsPerTask = 4096;

// Calls body(first, count) for pieces of [begin, end).
template <typename Body>
void for_each_piece(Context& context, size_t begin, size_t end, const Body& body) {
  if (begin >= end) return;
  context.pool.for_each(int((end - begin + kFloatsPerTask - 1) / kFloatsPerTask), [&](int task, int) {
    const size_t first = begin + task * kFloatsPerTask;
    body(first, std::min(kFloatsPerTask, end - first));
  });
}

// Passes each rank's table to the others, a slot at a time. `longest` counts the floats of the largest one.
// Calls take(part, first, count) for pieces of those, where part(rank) points at float `first` of that rank's table.
template <typename Take>
void exchange_parts(Context& context, const Exchange& exchange, const Buffer& table, size_t longest, int output_width,
                    const Take& take) {
  const float* own = table.floats();
  size_t start = 0;
  // Empty tables meet too, in case another rank's is not.
  do {
    const size_t end = std::min(start + exchange.slot_floats(), longest);
    const uint64_t round = exchange.next_round();
    float* slot = exchange.slot(round, exchange.rank());
    for_each_piece(context, start, std::min(end, table.size()),
                   [&](size_t first, size_t count) { std::copy_n(own + first, count, slot + (first - start)); });
    exchange.meet(round, table.rows(), output_width);
    for_each_piece(context, start, end, [&](size_t first, size_t count) {
      const auto part = [&](int rank) -> const float* {
        return rank == exchange.rank() ? own + first : exchange.slot(round, rank) + (first - start);
      };
      take(part, first, count);
    });
    start = end;
  } while (start < longest);
}

class SumOver : public Op {
 public:
  explicit SumOver(Exchange exchange) : Op("sum_over", 1, 1), exchange_(std::move(exchange)) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer& table = *inputs[0];
    float* output = outputs[0]->resize_floats(table.rows(), table.width());
    exchange_parts(context, exchange_, table, table.size(), table.width(),
                   [&](const auto& part, size_t first, size_t count) {
                     float* sums = output + first;
                     if (exchange_.size() == 1) std::copy_n(part(0), count, sums);
                     for (int rank = 1; rank < exchange_.size(); ++rank) {
                       context.kernels.add(rank == 1 ? part(0) : sums, part(rank), int(count), sums);
                     }
                   });
  }

 private:
  const Exchange exchange_;
};

class JoinColumns : public Op {
 public:
  JoinColumns(Exchange exchange, std::vector<int> widths)
      : Op("join_columns", 1, 1), exchange_(std::move(exchange)), widths_(std::move(widths)) {
    require(int(widths_.size()) == exchange_.size(), "each rank needs a width");
    for (int width : widths_) {
      require(width >= 0, "a width cannot be negative");
      first_columns_.push_back(total_width_);
      total_width_ += width;
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer& table = *inputs[0];
    require(table.width() == widths_[exchange_.rank()], "the table does not have this rank's width");
    const size_t rows = table.rows(), longest = rows * *std::max_element(widths_.begin(), widths_.end());
    float* output = outputs[0]->resize_floats(table.rows(), total_width_);
    exchange_parts(context, exchange_, table, longest, total_width_, [&](const auto& part, size_t first, size_t count) {
      for (int rank = 0; rank < exchange_.size(); ++rank) {
        const size_t width = widths_[rank], end = std::min(first + count, rows * width);
        for (size_t at = first; at < end;) {
          const size_t row = at / width, column = at % width, length = std::min(width - column, end - at);
          std::copy_n(part(rank) + (at - first), length, output + row * total_width_ + first_columns_[rank] + column);
          at += length;
        }
      }
    });
  }

 private:
  const Exchange exchange_;
  const std::vector<int> widths_;
  std::vector<int> first_columns_;
  int total_width_ = 0;
};

}  // namespace

std::shared_ptr<Op> make_sum_over(Exchange exchange) { return std::make_shared<SumOver>(std::move(exchange)); }

std::shared_ptr<Op> make_join_columns(Exchange exchange, std::vector<int> widths) {
  return std::make_shared<JoinColumns>(std::move(exchange), std::move(widths));
}

}  // namespace octavo
