#include "ops/router.h"

#include <cmath>
#include <numeric>

namespace octavo {
namespace {

// It runs on the calling thread, since the work is too small to be worth waking the pool.
class Router : public Op {
 public:
  Router(int expert_count, int top_count, bool normalizes)
      : Op("router", 1, 2), expert_count_(expert_count), top_count_(top_count), normalizes_(normalizes) {
    require(top_count > 0 && top_count <= expert_count, "a token cannot choose that many experts");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Kernels& kernels = context.kernels;
    const int rows = inputs[0]->rows(), count = expert_count_;
    require(inputs[0]->width() == count, "each token needs a logit for each expert");
    const float* logits = inputs[0]->floats();
    int32_t* indices = outputs[0]->resize_integers(rows, top_count_);
    float* weights = outputs[1]->resize_floats(rows, top_count_);

    std::vector<float> scores(count);
    std::vector<int> order(count);
    const auto end = order.begin() + top_count_;
    for (int row = 0; row < rows; ++row, logits += count, indices += top_count_, weights += top_count_) {
      std::iota(order.begin(), order.end(), 0);
      if (kernels.all_finite(logits, count)) {
        double total = kernels.exponentiate(logits, count, kernels.maximum(logits, count), 1, scores.data());
        std::partial_sort(order.begin(), end, order.end(),
                          [&](int a, int b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
        if (normalizes_)
          total = std::accumulate(order.begin(), end, 0.0, [&](double sum, int i) { return sum + scores[i]; });
        for (int i = 0; i < top_count_; ++i) weights[i] = float(scores[order[i]] / total);
      } else {
        // The logits cannot be ranked, and the fault must reach this token's output.
        std::fill_n(weights, top_count_, NAN);
      }
      std::copy(order.begin(), end, indices);
    }
  }

 private:
  const int expert_count_, top_count_;
  const bool normalizes_;
};

}  // namespace

std::shared_ptr<Op> make_router(int expert_count, int top_count, bool normalizes) {
  return std::make_shared<Router>(expert_count, top_count, normalizes);
}

}  // namespace octavo
