#include "ops/rowwise.h"

#include <cmath>

namespace octavo {
namespace {

void copy_table(Context& context, const Buffer& table, float* output) {
  const float* input = table.floats();
  context.for_each_piece(table.size(),
                         [&](size_t first, int count) { std::copy_n(input + first, count, output + first); });
}

class Normalize : public Op {
 public:
  Normalize(Norm norm, bool adds_residual) : Op("norm", 1 + adds_residual, 1 + adds_residual), norm_(std::move(norm)) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = inputs[0]->width(), run = norm_.width();
    for (const Buffer* input : inputs) {
      require(input->rows() == rows && input->width() == width && run > 0 && width % run == 0,
              "the input's shape does not match the norm");
    }
    const float* input = inputs[0]->floats();
    const float* residual = input_count == 2 ? inputs[1]->floats() : nullptr;
    float* normed = outputs[0]->resize_floats(rows, width);
    float* sum = input_count == 2 ? outputs[1]->resize_floats(rows, width) : nullptr;
    context.for_each_row(rows * (width / run), run, [&](size_t index) {
      const size_t at = index * run;
      if (sum) context.kernels.add(input + at, residual + at, run, sum + at);
      norm_.apply(context.kernels, (sum ? sum : input) + at, normed + at);
    });
  }

 private:
  const Norm norm_;
};

// Computed once a step for all layers, so no table grows with the context length.
class RotaryAngles : public Op {
 public:
  RotaryAngles(std::vector<float> frequencies, std::vector<int> axes, int axis_count, float scale)
      : Op("rotary_angles", 1, 1),
        frequencies_(std::move(frequencies)),
        axes_(std::move(axes)),
        axis_count_(axis_count),
        scale_(scale) {
    require(axis_count > 0 && axes_.size() == frequencies_.size(), "each frequency needs an axis");
    for (int axis : axes_) require(axis >= 0 && axis < axis_count, "an axis is out of range");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* positions = inputs[0]->integers();
    require(inputs[0]->size() % axis_count_ == 0, "each token needs a position on each axis");
    const int rows = int(inputs[0]->size() / axis_count_), pairs = int(frequencies_.size());
    float* output = outputs[0]->resize_floats(rows, 2 * pairs);
    context.for_each_row(rows, pairs * 32, [&](size_t row) {
      float* angles = output + row * 2 * pairs;
      for (int i = 0; i < pairs; ++i) {
        const float angle = float(positions[row * axis_count_ + axes_[i]]) * frequencies_[i];
        angles[i] = std::cos(angle) * scale_;
        angles[pairs + i] = std::sin(angle) * scale_;
      }
    });
  }

 private:
  const std::vector<float> frequencies_;
  const std::vector<int> axes_;
  const int axis_count_;
  const float scale_;
};

class PositionScales : public Op {
 public:
  PositionScales(float strength, int period) : Op("position_scales", 1, 1), strength_(strength), period_(period) {
    require(period > 0, "a period must be positive");
  }

  void run(Context&, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* positions = inputs[0]->indices(INT32_MAX, "a position is out of range");
    const int rows = int(inputs[0]->size());
    float* output = outputs[0]->resize_floats(rows, 1);
    for (int row = 0; row < rows; ++row) output[row] = 1 + strength_ * std::log1p(float(positions[row] / period_));
  }

 private:
  const float strength_;
  const int period_;
};

class SelectPositions : public Op {
 public:
  explicit SelectPositions(int axis_count) : Op("select_positions", 2, 1), axis_count_(axis_count) {
    require(axis_count > 0, "a token needs a position");
  }

  void run(Context&, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* positions = inputs[0]->integers();
    require(inputs[0]->size() % axis_count_ == 0, "each token needs a position on each axis");
    const int32_t* chosen = inputs[1]->indices(inputs[0]->size() / axis_count_, "a row number is out of range");
    const int rows = int(inputs[1]->size());
    int32_t* output = outputs[0]->resize_integers(rows * axis_count_, 1);
    for (int row = 0; row < rows; ++row)
      output = std::copy_n(positions + chosen[row] * axis_count_, axis_count_, output);
  }

 private:
  const int axis_count_;
};

class SelectColumns : public Op {
 public:
  SelectColumns(int start, int end) : Op("select_columns", 1, 1), start_(start), end_(end) {
    require(start >= 0 && start <= end, "a range of columns must not be reversed or negative");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = inputs[0]->width(), count = end_ - start_;
    require(end_ <= width, "a column is out of range");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, count);
    context.for_each_row(rows, count,
                         [&](size_t row) { std::copy_n(input + row * width + start_, count, output + row * count); });
  }

 private:
  const int start_, end_;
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

class ReplaceRows : public Op {
 public:
  ReplaceRows() : Op("replace_rows", 3, 1) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer &table = *inputs[0], &values = *inputs[2];
    const int32_t* chosen = inputs[1]->indices(table.rows(), "a row number is out of range");
    const size_t count = inputs[1]->size(), width = table.width();
    require(values.size() == count * width, "the values do not match the rows");
    float* output = outputs[0]->resize_floats(table.rows(), table.width());
    copy_table(context, table, output);
    for (size_t i = 0; i < count; ++i) std::copy_n(values.floats() + i * width, width, output + chosen[i] * width);
  }
};

class JoinRows : public Op {
 public:
  explicit JoinRows(int count) : Op("join_rows", 1, 1), count_(count) { require(count > 0, "no rows to join"); }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer& table = *inputs[0];
    require(table.rows() % count_ == 0, "the rows do not divide evenly");
    copy_table(context, table, outputs[0]->resize_floats(table.rows() / count_, table.width() * count_));
  }

 private:
  const int count_;
};

}  // namespace

std::shared_ptr<Op> make_norm(Norm norm, bool adds_residual) {
  return std::make_shared<Normalize>(std::move(norm), adds_residual);
}

std::shared_ptr<Op> make_rotary_angles(std::vector<float> frequencies, std::vector<int> axes, int axis_count,
                                       float scale) {
  return std::make_shared<RotaryAngles>(std::move(frequencies), std::move(axes), axis_count, scale);
}

std::shared_ptr<Op> make_position_scales(float strength, int period) {
  return std::make_shared<PositionScales>(strength, period);
}

std::shared_ptr<Op> make_select_positions(int axis_count) { return std::make_shared<SelectPositions>(axis_count); }

std::shared_ptr<Op> make_select_columns(int start, int end) { return std::make_shared<SelectColumns>(start, end); }

std::shared_ptr<Op> make_select_rows() { return std::make_shared<SelectRows>(); }

std::shared_ptr<Op> make_replace_rows() { return std::make_shared<ReplaceRows>(); }

std::shared_ptr<Op> make_join_rows(int count) { return std::make_shared<JoinRows>(count); }

}  // namespace octavo
