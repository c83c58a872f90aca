#include "ops/experts.h"

#include <cmath>
#include <numeric>

namespace octavo {
namespace {

// Each expert runs once, on all the tokens that chose it. A token's sum is always in the order of the experts.
class Experts : public Op {
 public:
  Experts(std::vector<Expert> experts, Activation activation, int top_count, bool normalizes)
      : Op("experts", 2, 1), top_count_(top_count), normalizes_(normalizes) {
    require(top_count > 0 && top_count <= int(experts.size()), "a token cannot choose that many experts");
    width_ = experts[0].gate.matrix->inputs();
    for (Expert& expert : experts) {
      require(expert.down.matrix->outputs() == width_, "an expert must keep its input's width");
      inner_.push_back(make_gated_linear(std::move(expert.gate), std::move(expert.up), activation));
      outer_.push_back(make_linear({std::move(expert.down)}, Activation::kIdentity));
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = width_;
    require(inputs[0]->width() == width, "the input's width does not match the experts");
    require(inputs[1]->rows() == rows && inputs[1]->width() == int(inner_.size()),
            "each token needs a logit for each expert");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    std::fill_n(output, size_t(rows) * width, 0.f);

    Buffer &gathered = context.op_buffers[0], &inner = context.op_buffers[1];
    const std::vector<std::vector<Choice>> choices = route(context.kernels, *inputs[1]);
    for (size_t expert = 0; expert < choices.size(); ++expert) {
      const std::vector<Choice>& chosen = choices[expert];
      const int count = int(chosen.size());
      if (count == 0) continue;
      float* values = gathered.resize_floats(count, width);
      context.for_each_row(count, width,
                           [&](size_t i) { std::copy_n(input + chosen[i].row * width, width, values + i * width); });
      inner_[expert]->run(context, {&gathered}, {&inner});
      outer_[expert]->run(context, {&inner}, {&gathered});
      const float* results = gathered.floats();
      context.for_each_row(count, width, [&](size_t i) {
        context.kernels.add_scaled(results + i * width, chosen[i].weight, width, output + chosen[i].row * width);
      });
    }
  }

 private:
  struct Choice {
    size_t row;
    float weight;
  };

  std::vector<std::vector<Choice>> route(const Kernels& kernels, const Buffer& router) const {
    const int count = router.width();
    std::vector<std::vector<Choice>> choices(count);
    std::vector<float> weights(count);
    std::vector<int> order(count);
    const float* logits = router.floats();
    for (size_t row = 0; row < size_t(router.rows()); ++row, logits += count) {
      if (!kernels.all_finite(logits, count)) {
        // They cannot be ranked, and the fault must reach this token's output.
        choices[0].push_back({row, NAN});
        continue;
      }
      double total = kernels.exponentiate(logits, count, kernels.maximum(logits, count), 1, weights.data());
      std::iota(order.begin(), order.end(), 0);
      const auto end = order.begin() + top_count_;
      std::partial_sort(order.begin(), end, order.end(),
                        [&](int a, int b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
      if (normalizes_)
        total = std::accumulate(order.begin(), end, 0.0, [&](double sum, int i) { return sum + weights[i]; });
      for (auto expert = order.begin(); expert != end; ++expert)
        choices[*expert].push_back({row, float(weights[*expert] / total)});
    }
    return choices;
  }

  const int top_count_;
  const bool normalizes_;
  int width_;
  std::vector<std::shared_ptr<Op>> inner_, outer_;
};

}  // namespace

std::shared_ptr<Op> make_experts(std::vector<Expert> experts, Activation activation, int top_count, bool normalizes) {
  return std::make_shared<Experts>(std::move(experts), activation, top_count, normalizes);
}

}  // namespace octavo
