#include "ops/rowwise.h"

#include <cmath>

namespace octavo {
namespace {

class RmsNorm : public Op {
 public:
  RmsNorm(std::vector<float> weight, float epsilon, bool adds_residual)
      : Op("norm", 1 + adds_residual, 1 + adds_residual), weight_(std::move(weight)), epsilon_(epsilon) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = int(weight_.size());
    for (const Buffer* input : inputs) {
      require(input->rows() == rows && input->width() == width, "the input's shape does not match the norm");
    }
    const float* input = inputs[0]->floats();
    const float* residual = input_count == 2 ? inputs[1]->floats() : nullptr;
    float* normed = outputs[0]->resize_floats(rows, width);
    float* sum = input_count == 2 ? outputs[1]->resize_floats(rows, width) : nullptr;
    context.for_each_row(rows, width, [&](size_t row) {
      const size_t offset = row * width;
      if (sum) context.kernels.add(input + offset, residual + offset, width, sum + offset);
      context.kernels.rms_norm((sum ? sum : input) + offset, weight_.data(), epsilon_, width, normed + offset);
    });
  }

 private:
  const std::vector<float> weight_;
  const float epsilon_;
};

// Computed once a step for all layers, so no table grows with the context length.
class RotaryAngles : public Op {
 public:
  RotaryAngles(std::vector<float> frequencies, float scale)
      : Op("rotary_angles", 1, 1), frequencies_(std::move(frequencies)), scale_(scale) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* positions = inputs[0]->integers();
    const int rows = int(inputs[0]->size()), pairs = int(frequencies_.size());
    float* output = outputs[0]->resize_floats(rows, 2 * pairs);
    context.for_each_row(rows, pairs * 32, [&](size_t row) {
      float* angles = output + row * 2 * pairs;
      for (int i = 0; i < pairs; ++i) {
        const float angle = float(positions[row]) * frequencies_[i];
        angles[i] = std::cos(angle) * scale_;
        angles[pairs + i] = std::sin(angle) * scale_;
      }
    });
  }

 private:
  const std::vector<float> frequencies_;
  const float scale_;
};

class SelectRows : public Op {
 public:
  SelectRows() : Op("select_rows", 2, 1) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const float* input = inputs[0]->floats();
    const int32_t* chosen = inputs[1]->indices(inputs[0]->rows(), "a row number is out of range");
    const int rows = int(inputs[1]->size()), width = inputs[0]->width();
    float* output = outputs[0]->resize_floats(rows, width);
    context.for_each_row(rows, width, [&](size_t row) {
      std::copy_n(input + size_t(chosen[row]) * width, width, output + row * width);
    });
  }
};

}  // namespace

std::shared_ptr<Op> make_rms_norm(std::vector<float> weight, float epsilon, bool adds_residual) {
  return std::make_shared<RmsNorm>(std::move(weight), epsilon, adds_residual);
}

std::shared_ptr<Op> make_rotary_angles(std::vector<float> frequencies, float scale) {
  return std::make_shared<RotaryAngles>(std::move(frequencies), scale);
}

std::shared_ptr<Op> make_select_rows() { return std::make_shared<SelectRows>(); }

}  // namespace octavo
