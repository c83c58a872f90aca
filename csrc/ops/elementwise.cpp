#include "ops/elementwise.h"

namespace octavo {
namespace {

class Add : public Op {
 public:
  Add() : Op("add", 2, 1) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = inputs[0]->width();
    require(inputs[1]->rows() == rows && inputs[1]->width() == width, "only tables of one shape can be added");
    const float *left = inputs[0]->floats(), *right = inputs[1]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    context.for_each_piece(inputs[0]->size(), [&](size_t first, int count) {
      context.kernels.add(left + first, right + first, count, output + first);
    });
  }
};

class Multiply : public Op {
 public:
  explicit Multiply(Activation activation) : Op("multiply", 2, 1), activation_(activation) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Kernels& kernels = context.kernels;
    const int rows = inputs[1]->rows(), width = inputs[1]->width(), gate_count = inputs[0]->width();
    require(inputs[0]->rows() == rows && gate_count > 0 && width % gate_count == 0,
            "each row needs gates that divide its columns");
    const float *gates = inputs[0]->floats(), *input = inputs[1]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    if (gate_count == width) {
      return context.for_each_piece(inputs[1]->size(), [&](size_t first, int count) {
        kernels.multiply(gates + first, activation_, input + first, count, output + first);
      });
    }
    float* factors = context.shared_scratch.reserve<float>(inputs[0]->size());
    const int run = width / gate_count;
    context.for_each_row(rows, width, [&](size_t row) {
      const size_t first = row * gate_count;
      kernels.multiply(gates + first, activation_, nullptr, gate_count, factors + first);
      for (size_t gate = first; gate < first + gate_count; ++gate) {
        kernels.scale(input + gate * run, factors[gate], run, output + gate * run);
      }
    });
  }

 private:
  const Activation activation_;
};

// Calls body(kernels, input, count, output) for pieces of the table, so that one row of logits is shared out too.
template <typename Body>
class MapValues : public Op {
 public:
  MapValues(const char* name, Body body) : Op(name, 1, 1), body_(body) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = inputs[0]->width();
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    context.for_each_piece(inputs[0]->size(), [&](size_t first, int count) {
      body_(context.kernels, input + first, count, output + first);
    });
  }

 private:
  const Body body_;
};

template <typename Body>
std::shared_ptr<Op> map_values(const char* name, Body body) {
  return std::make_shared<MapValues<Body>>(name, body);
}

}  // namespace

std::shared_ptr<Op> make_add() { return std::make_shared<Add>(); }

std::shared_ptr<Op> make_multiply(Activation activation) { return std::make_shared<Multiply>(activation); }

std::shared_ptr<Op> make_scale(float factor) {
  return map_values("scale", [=](const Kernels& kernels, const float* input, int count, float* output) {
    kernels.scale(input, factor, count, output);
  });
}

std::shared_ptr<Op> make_clamp(float low, float high) {
  require(low <= high, "a clamp's low limit must not lie above its high one");
  return map_values("clamp", [=](const Kernels& kernels, const float* input, int count, float* output) {
    kernels.clamp_between(input, low, high, count, output);
  });
}

std::shared_ptr<Op> make_soft_cap(float limit) {
  require(limit > 0, "a cap must be positive");
  return map_values("soft_cap", [=](const Kernels& kernels, const float* input, int count, float* output) {
    kernels.cap(input, limit, count, output);
  });
}

}  // namespace octavo
