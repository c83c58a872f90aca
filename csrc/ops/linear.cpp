#include "ops/linear.h"

namespace octavo {
namespace {

class Linear : public Op {
 public:
  Linear(std::vector<Projection> projections, Epilogue epilogue)
      : Op(epilogue.is_gated ? "gated_linear" : "linear", 1, 1), projections_(std::move(projections), epilogue) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int count = inputs[0]->rows(), width = projections_.inputs();
    require(inputs[0]->width() == width, "the input's width does not match the matrix");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(count, projections_.outputs());
    if (count == 0) return;

    // With several tasks each, threads end at about the same time.
    constexpr int kTasksPerThread = 4;
    const UpdatePass updates(context, projections_.updates(), count);
    uint8_t* prepared = context.shared_scratch.reserve<uint8_t>(count * projections_.row_bytes());
    const auto rows = projections_.plan(count, prepared, output, kTasksPerThread * context.pool.thread_count());
    context.for_each_row(count, width,
                         [&](size_t row) { projections_.prepare_row(rows, int(row), input + row * width); });
    context.pool.for_each(updates.task_count(), [&](int task, int) { updates.project_down(task, input); });
    context.will_do(projections_.workload(count));
    const int tasks = projections_.task_count(rows);
    context.pool.for_each(tasks, [&](int task, int thread) {
      context.pool.idle_prefetch(thread).note(
          number_, [&] { return projections_.stream_from(task, ceil_div(tasks, context.pool.thread_count())); });
      projections_.multiply(context.kernels, rows, task, &updates);
    });
  }

 private:
  static inline std::atomic<size_t> next_number_{0};

  const Projections projections_;
  const size_t number_ = next_number_++;
};

class Embedding : public Op {
 public:
  Embedding(std::shared_ptr<const Matrix> matrix, float scale, std::optional<int> first_row)
      : Op("embedding", 1, 1), matrix_(std::move(matrix)), scale_(scale), first_row_(first_row) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* token_ids = first_row_
                                   ? inputs[0]->integers()
                                   : inputs[0]->indices(matrix_->outputs(), "a token id is outside the vocabulary");
    const int rows = int(inputs[0]->size()), width = matrix_->inputs();
    float* output = outputs[0]->resize_floats(rows, width);
    context.reserve_for_threads(matrix_->ordering_floats());
    context.pool.for_each(rows, [&](int row, int thread) {
      float* target = output + size_t(row) * width;
      const int64_t own_row = int64_t{token_ids[row]} - first_row_.value_or(0);
      if (own_row < 0 || own_row >= matrix_->outputs()) {
        std::fill_n(target, width, 0.0f);
        return;
      }
      matrix_->read_row(int(own_row), context.floats_of(thread), target);
      context.kernels.scale(target, scale_, width, target);
    });
  }

 private:
  const std::shared_ptr<const Matrix> matrix_;
  const float scale_;
  const std::optional<int> first_row_;
};

}  // namespace

std::shared_ptr<Op> make_linear(std::vector<Projection> projections, Activation activation) {
  return std::make_shared<Linear>(std::move(projections), Epilogue{activation});
}

std::shared_ptr<Op> make_gated_linear(Projection gate, Projection up, Activation activation) {
  return std::make_shared<Linear>(std::vector<Projection>{std::move(gate), std::move(up)}, Epilogue{activation, true});
}

std::shared_ptr<Op> make_embedding(std::shared_ptr<const Matrix> matrix, float scale, std::optional<int> first_row) {
  return std::make_shared<Embedding>(std::move(matrix), scale, first_row);
}

}  // namespace octavo
