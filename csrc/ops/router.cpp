#include "ops/router.h"

#include <cmath>
#include <numeric>

namespace octavo {
namespace {

// Ranking is scalar code with branches, so an expert costs as much as this many floats of a norm.
constexpr int kWorkPerExpert = 16;

// Lists the indices of the `top_count` largest values from the largest down, the lowest first among equals.
void choose_best(const float* values, int count, int top_count, int32_t* best) {
  for (int index = 0; index < count; ++index) {
    if (index >= top_count && values[index] <= values[best[top_count - 1]]) continue;
    int place = std::min(index, top_count - 1);
    for (; place > 0 && values[index] > values[best[place - 1]]; --place) best[place] = best[place - 1];
    best[place] = index;
  }
}

class Router : public Op {
 public:
  Router(const RouterOptions& options, std::vector<float> bias, std::vector<float> scales)
      : Op("router", 1, 2), options_(options), bias_(std::move(bias)), scales_(std::move(scales)) {
    const int count = options.expert_count, groups = options.group_count;
    require(options.top_group_count > 0 && options.top_group_count <= groups && count % groups == 0,
            "the experts must lie in equal groups, of which a token chooses some");
    require(!drops_groups() || count / groups >= 2, "a group needs at least two experts");
    require(options.top_count > 0 && options.top_count <= count / groups * options.top_group_count,
            "a token cannot choose that many experts");
    require((bias_.empty() || int(bias_.size()) == count) && (scales_.empty() || int(scales_.size()) == count),
            "a router's bias and scales need a value for each expert");
    for (float value : bias_) require(std::isfinite(value), "a router's bias must be finite");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows();
    const size_t count = options_.expert_count, top_count = options_.top_count;
    require(size_t(inputs[0]->width()) == count, "each token needs a logit for each expert");
    const float* logits = inputs[0]->floats();
    int32_t* indices = outputs[0]->resize_integers(rows, options_.top_count);
    float* weights = outputs[1]->resize_floats(rows, options_.top_count);
    context.reserve_for_threads(2 * count + options_.group_count);
    context.for_each_stretch(rows, kWorkPerExpert * options_.expert_count, [&](int first, int end, int thread) {
      for (int row = first; row < end; ++row) {
        route(context.kernels, logits + row * count, context.floats_of(thread), indices + row * top_count,
              weights + row * top_count);
      }
    });
  }

 private:
  bool drops_groups() const { return options_.top_group_count < options_.group_count; }

  void route(const Kernels& kernels, const float* logits, float* scratch, int32_t* indices, float* weights) const {
    const int count = options_.expert_count, top_count = options_.top_count;
    if (!kernels.all_finite(logits, count)) {
      // The logits cannot be ranked, and the fault must reach this token's output.
      std::iota(indices, indices + top_count, 0);
      std::fill_n(weights, top_count, NAN);
      return;
    }
    // An expert's score is its entry divided by the total.
    float *scores = scratch, *ranked = scratch + count;
    double total = 1;
    if (options_.uses_sigmoid) {
      kernels.multiply(logits, Activation::kSigmoid, nullptr, count, scores);
    } else {
      total = kernels.exponentiate(logits, count, kernels.maximum(logits, count), 1, scores);
    }
    if (bias_.empty() && !drops_groups()) {
      choose_best(logits, count, top_count, indices);
    } else {
      kernels.scale(scores, float(1 / total), count, ranked);
      if (!bias_.empty()) kernels.add(ranked, bias_.data(), count, ranked);
      if (drops_groups()) drop_groups(ranked, ranked + count);
      choose_best(ranked, count, top_count, indices);
    }
    if (options_.normalizes) {
      total *= options_.epsilon;
      for (int i = 0; i < top_count; ++i) total += scores[indices[i]];
    }
    for (int i = 0; i < top_count; ++i) {
      weights[i] = float(scores[indices[i]] / total) * (scales_.empty() ? 1 : scales_[indices[i]]);
    }
  }

  void drop_groups(float* ranked, float* totals) const {
    const int groups = options_.group_count, size = options_.expert_count / groups;
    for (int group = 0; group < groups; ++group) {
      const float* members = ranked + group * size;
      int32_t best[2];
      choose_best(members, size, 2, best);
      totals[group] = members[best[0]] + members[best[1]];
    }
    for (int group = 0; group < groups; ++group) {
      int better = 0;
      for (int other = 0; other < groups; ++other) {
        better += totals[other] > totals[group] || (totals[other] == totals[group] && other < group);
      }
      if (better >= options_.top_group_count) std::fill_n(ranked + group * size, size, -INFINITY);
    }
  }

  const RouterOptions options_;
  const std::vector<float> bias_, scales_;
};

}  // namespace

std::shared_ptr<Op> make_router(const RouterOptions& options, std::vector<float> bias, std::vector<float> scales) {
  return std::make_shared<Router>(options, std::move(bias), std::move(scales));
}

}  // namespace octavo
