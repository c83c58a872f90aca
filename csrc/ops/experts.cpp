#include "ops/experts.h"

namespace octavo {
namespace {

// x -> the clamped SwiGLU of gate(x) and up(x)
class ClampedGatedLinear : public Op {
 public:
  ClampedGatedLinear(Projection gate, Projection up, ClampedSwiglu form)
      : Op("clamped_gated_linear", 1, 1), form_(form) {
    require(gate.matrix->outputs() == up.matrix->outputs(), "gate and up must be the same size");
    require(form.limit > 0, "a SwiGLU's limit must be positive");
    linear_ = make_linear({std::move(gate), std::move(up)}, Activation::kIdentity);
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    // The first two belong to `Experts`.
    Buffer& both = context.op_buffers[2];
    linear_->run(context, inputs, {&both});
    const int width = both.width() / 2;
    const float* input = both.floats();
    float* output = outputs[0]->resize_floats(both.rows(), width);
    context.for_each_row(both.rows(), width, [&](size_t row) {
      const float* gates = input + row * 2 * width;
      context.kernels.clamped_swiglu(gates, gates + width, form_, width, output + row * width);
    });
  }

 private:
  const ClampedSwiglu form_;
  std::shared_ptr<Op> linear_;
};

// Each expert runs once, on all the tokens that chose it. A token's sum is always in the order of the experts.
class Experts : public Op {
 public:
  // make_inner(gate, up) gives an expert's first half.
  template <typename MakeInner>
  Experts(std::vector<Expert> experts, const MakeInner& make_inner) : Op("experts", 3, 1) {
    require(!experts.empty(), "a mixture needs at least one expert");
    width_ = experts[0].gate.matrix->inputs();
    for (Expert& expert : experts) {
      require(expert.down.matrix->outputs() == width_, "an expert must keep its input's width");
      inner_.push_back(make_inner(std::move(expert.gate), std::move(expert.up)));
      outer_.push_back(make_linear({std::move(expert.down)}, Activation::kIdentity));
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = width_;
    require(inputs[0]->width() == width, "the input's width does not match the experts");
    require(inputs[2]->rows() == rows && inputs[1]->size() == inputs[2]->size(),
            "each token needs weights, and an expert for each weight");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    std::fill_n(output, size_t(rows) * width, 0.f);

    Buffer &gathered = context.op_buffers[0], &inner = context.op_buffers[1];
    const std::vector<std::vector<Choice>> choices = group_by_expert(*inputs[1], *inputs[2]);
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

  std::vector<std::vector<Choice>> group_by_expert(const Buffer& indices, const Buffer& weights) const {
    const int32_t* expert = indices.indices(inner_.size(), "an expert's index is out of range");
    const float* weight = weights.floats();
    std::vector<std::vector<Choice>> choices(inner_.size());
    for (size_t row = 0; row < size_t(weights.rows()); ++row) {
      for (int i = 0; i < weights.width(); ++i) {
        std::vector<Choice>& chosen = choices[*expert++];
        // Two threads would add to the same row at once.
        require(chosen.empty() || chosen.back().row != row, "a token names an expert twice");
        chosen.push_back({row, *weight++});
      }
    }
    return choices;
  }

  int width_;
  std::vector<std::shared_ptr<Op>> inner_, outer_;
};

}  // namespace

std::shared_ptr<Op> make_experts(std::vector<Expert> experts, Activation activation) {
  return std::make_shared<Experts>(std::move(experts), [&](Projection gate, Projection up) {
    return make_gated_linear(std::move(gate), std::move(up), activation);
  });
}

std::shared_ptr<Op> make_experts(std::vector<Expert> experts, ClampedSwiglu form) {
  return std::make_shared<Experts>(std::move(experts), [&](Projection gate, Projection up) {
    return std::make_shared<ClampedGatedLinear>(std::move(gate), std::move(up), form);
  });
}

}  // namespace octavo
