#include "ops/experts.h"

#include <numeric>

namespace octavo {
namespace {

// One grouped product: each of several experts' matrices, times the rows of its own tokens.
class GroupedProduct {
 public:
  struct Part {
    const Projections* projections;
    int count;
  };

  // The parts' rows follow each other in the output.
  GroupedProduct(Context& context, const std::vector<Part>& parts, float* output) : context_(context), parts_(parts) {
    size_t bytes = 0;
    for (const Part& part : parts) bytes += part.count * part.projections->row_bytes();
    uint8_t* prepared = context.shared_scratch.reserve<uint8_t>(bytes);
    for (const auto& [projections, count] : parts) {
      rows_.push_back(projections->plan(count, prepared, output));
      prepared += count * projections->row_bytes();
      output += size_t(count) * projections->outputs();
      row_starts_.push_back(row_starts_.back() + count);
      task_starts_.push_back(task_starts_.back() + projections->task_count(rows_.back()));
    }
  }

  // input_of(part, row in it) gives a row's values.
  template <typename InputOf>
  void run(const InputOf& input_of) const {
    context_.for_each_row(row_starts_.back(), parts_[0].projections->inputs(), [&](size_t index) {
      const int part = part_of(row_starts_, int(index)), row = int(index) - row_starts_[part];
      parts_[part].projections->prepare_row(rows_[part], row, input_of(part, row));
    });
    for (const Part& part : parts_) context_.will_do(part.projections->workload(part.count));
    context_.pool.for_each(task_starts_.back(), [&](int place, int) {
      const int task = task_at(place), part = part_of(task_starts_, task);
      parts_[part].projections->multiply(context_.kernels, rows_[part], task - task_starts_[part], nullptr);
    });
  }

  int first_row(int part) const { return row_starts_[part]; }
  const float* result(int part, int row) const {
    return rows_[part].output + size_t(row) * parts_[part].projections->outputs();
  }

 private:
  // Each NUMA node holds a share of every expert's strips. Its threads get those.
  int task_at(int place) const {
    const int count = task_starts_.back(), strips = parts_[0].projections->strip_count();
    const int nodes = parts_[0].projections->node_count(), share = strips / nodes;
    if (nodes == 1 || strips % nodes != 0 || count % strips != 0) return place;
    const int node = place / (count / nodes), own = place % (count / nodes);
    return own / share * strips + node * share + own % share;
  }

  static int part_of(const std::vector<int>& starts, int index) {
    return int(std::upper_bound(starts.begin(), starts.end(), index) - starts.begin()) - 1;
  }

  Context& context_;
  const std::vector<Part>& parts_;
  std::vector<Projections::Rows> rows_;
  std::vector<int> row_starts_{0}, task_starts_{0};
};

// A token's sum is always in the order of the experts.
class Experts : public Op {
 public:
  Experts(std::vector<Expert> experts, Epilogue gate) : Op("experts", 3, 1) {
    require(!experts.empty(), "a mixture needs at least one expert");
    width_ = experts[0].gate.matrix->inputs();
    for (Expert& expert : experts) {
      require(!expert.gate.updates && !expert.up.updates && !expert.down.updates, "experts take no adapters");
      const Projections& inner = inner_.emplace_back(std::vector{std::move(expert.gate), std::move(expert.up)}, gate);
      const Projections& outer = outer_.emplace_back(std::vector{std::move(expert.down)}, Epilogue{});
      require(inner.inputs() == width_ && outer.outputs() == width_, "an expert must keep its input's width");
      require(outer.inputs() == inner.outputs(), "an expert's halves do not match");
      inner_width_ = std::max(inner_width_, inner.outputs());
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows();
    require(inputs[0]->width() == width_, "the input's width does not match the experts");
    require(inputs[2]->rows() == rows && inputs[1]->size() == inputs[2]->size(),
            "each token needs weights, and an expert for each weight");
    float* output = outputs[0]->resize_floats(rows, width_);
    context.for_each_row(rows, width_, [&](size_t row) { std::fill_n(output + row * width_, width_, 0.f); });

    // A decoding step is one group. A long prompt is several, so that what lies between the products stays in the
    // cache.
    const size_t group_size = std::max(256, 32 * context.pool.thread_count());
    const std::vector<Choice> choices = sort_by_expert(*inputs[1], *inputs[2]);
    for (size_t first = 0, end; first < choices.size(); first = end) {
      end = std::min(choices.size(), first + group_size);
      while (end < choices.size() && choices[end].expert == choices[end - 1].expert) ++end;
      run_group(context, choices.data() + first, int(end - first), inputs[0]->floats(), rows, output);
    }
  }

 private:
  struct Choice {
    int expert, row;
    float weight;
  };

  void run_group(Context& context, const Choice* choices, int count, const float* input, int rows,
                 float* output) const {
    std::vector<GroupedProduct::Part> inner_parts, outer_parts;
    for (int first = 0, end = 0; first < count; first = end) {
      while (end < count && choices[end].expert == choices[first].expert) ++end;
      inner_parts.push_back({&inner_[choices[first].expert], end - first});
      outer_parts.push_back({&outer_[choices[first].expert], end - first});
    }
    const GroupedProduct inner(context, inner_parts, context.op_buffers[0].resize_floats(count, inner_width_));
    inner.run([&](int part, int row) { return input + size_t(choices[inner.first_row(part) + row].row) * width_; });
    float* results = context.op_buffers[1].resize_floats(count, width_);
    GroupedProduct(context, outer_parts, results).run([&](int part, int row) { return inner.result(part, row); });

    // Each token's results, as a list in the order of the experts.
    std::vector<int> first_of(rows, -1), next(count);
    for (int index = count - 1; index >= 0; --index) next[index] = std::exchange(first_of[choices[index].row], index);
    context.for_each_row(rows, width_ * ceil_div(count, rows), [&](size_t row) {
      for (int index = first_of[row]; index >= 0; index = next[index]) {
        context.kernels.add_scaled(results + size_t(index) * width_, choices[index].weight, width_,
                                   output + row * width_);
      }
    });
  }

  std::vector<Choice> sort_by_expert(const Buffer& indices, const Buffer& weights) const {
    const int32_t* experts = indices.indices(inner_.size(), "an expert's index is out of range");
    std::vector<int> places(inner_.size() + 1);
    for (size_t i = 0; i < indices.size(); ++i) ++places[experts[i] + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    std::vector<Choice> choices(indices.size());
    for (size_t i = 0; i < indices.size(); ++i) {
      choices[places[experts[i]]++] = {experts[i], int(i / weights.width()), weights.floats()[i]};
    }
    const auto is_same = [](const Choice& a, const Choice& b) { return a.expert == b.expert && a.row == b.row; };
    require(std::adjacent_find(choices.begin(), choices.end(), is_same) == choices.end(),
            "a token names an expert twice");
    return choices;
  }

  int width_, inner_width_ = 0;
  std::vector<Projections> inner_, outer_;
};

}  // namespace

std::shared_ptr<Op> make_experts(std::vector<Expert> experts, Activation activation) {
  return std::make_shared<Experts>(std::move(experts), Epilogue{activation, true});
}

std::shared_ptr<Op> make_experts(std::vector<Expert> experts, ClampedSwiglu form) {
  return std::make_shared<Experts>(std::move(experts), Epilogue{Activation::kIdentity, true, form});
}

}  // namespace octavo
