#include "ops/linear.h"

namespace octavo {
namespace {

// How a product's rows are cut: into tiles that fill the registers, and the tiles into blocks that stay
// in the second-level cache while the panels stream past. Both cuts are even.
struct RowPlan {
  RowPlan(int rows, int tile_rows, size_t row_bytes) : rows(rows), tiles(ceil_div(rows, tile_rows)) {
    constexpr size_t kBlockBytes = 384 << 10;
    constexpr size_t kFewestRows = 48;
    blocks = ceil_div(rows, int(std::clamp<size_t>(kBlockBytes / row_bytes, kFewestRows, kMostRows)));
    most_block_rows = std::min(rows, ceil_div(tiles, blocks) * tile_rows);
  }
  int tile_start(int tile) const { return int(int64_t(rows) * tile / tiles); }
  int first_tile(int block) const { return int(int64_t(tiles) * block / blocks); }

  static constexpr size_t kMostRows = 192;
  int rows, tiles, blocks, most_block_rows;
};

class Linear : public Op {
 public:
  Linear(std::vector<Projection> projections, Activation activation, bool gated)
      : Op(gated ? "gated_linear" : "linear", 1, 1),
        projections_(std::move(projections)),
        activation_(activation),
        gated_(gated) {
    require(!projections_.empty(), "a linear op needs a matrix");
    for (Projection& projection : projections_) {
      const Matrix& matrix = *projection.matrix;
      require(matrix.inputs() == first().inputs(), "fused matrices must take the same input");
      require(!gated || matrix.outputs() == first().outputs(), "gate and up must be the same size");
      if (projection.bias.empty()) continue;
      require(int(projection.bias.size()) == matrix.outputs(), "a bias must have a value for each output");
      projection.bias.resize(size_t(matrix.panel_count()) * kPanelWidth);
    }
    for (int index = 0; index < (gated ? 1 : int(projections_.size())); ++index) {
      const Matrix& matrix = *projections_[index].matrix;
      for (int panel = 0; panel < matrix.panel_count(); ++panel) {
        const int columns = std::min(kPanelWidth, matrix.outputs() - panel * kPanelWidth);
        strips_.push_back({index, panel, width_, columns});
        width_ += columns;
      }
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Kernels& kernels = context.kernels;
    const int rows = inputs[0]->rows(), width = first().inputs(), padded = first().padded_inputs();
    require(inputs[0]->width() == width, "the input's width does not match the matrix");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, width_);
    if (rows == 0) return;

    const RowPlan plan(rows, kernels.float_tile_rows, padded * sizeof(float));
    float* tiles = context.shared_scratch.reserve<float>(size_t(rows) * padded);
    context.pool.for_each(plan.tiles, [&](int tile, int) {
      const size_t start = plan.tile_start(tile);
      kernels.pack_float_tile(input + start * width, int(plan.tile_start(tile + 1) - start), width, padded,
                              tiles + start * padded);
    });

    const size_t sum_count = size_t(plan.most_block_rows) * kPanelWidth;
    context.reserve_for_threads(2 * sum_count);
    const int strip_count = int(strips_.size());
    context.pool.for_each(plan.blocks * strip_count, [&](int task, int thread) {
      const Strip& strip = strips_[task % strip_count];
      const int first_tile = plan.first_tile(task / strip_count), end_tile = plan.first_tile(task / strip_count + 1);
      const int first_row = plan.tile_start(first_tile);
      const auto multiply = [&](const Projection& projection, float* sums) {
        const Panel panel = projection.matrix->panel(strip.panel);
        for (int tile = first_tile; tile < end_tile; ++tile) {
          const int start = plan.tile_start(tile);
          kernels.multiply_floats(panel, tiles + size_t(start) * padded, plan.tile_start(tile + 1) - start,
                                  sums + (start - first_row) * kPanelWidth);
        }
        return projection.bias.empty() ? nullptr : projection.bias.data() + strip.panel * kPanelWidth;
      };
      float* sums = context.floats_of(thread);
      float* factors = gated_ ? sums + sum_count : nullptr;
      const float* bias = multiply(projections_[strip.projection], sums);
      const float* factor_bias = gated_ ? multiply(projections_[1], factors) : nullptr;
      kernels.finish_panel(sums, bias, activation_, factors, factor_bias, plan.tile_start(end_tile) - first_row,
                           strip.columns, output + size_t(first_row) * width_ + strip.first_column, width_);
    });
  }

 private:
  // The output columns that one panel makes.
  struct Strip {
    int projection, panel, first_column, columns;
  };

  const Matrix& first() const { return *projections_[0].matrix; }

  std::vector<Projection> projections_;
  const Activation activation_;
  const bool gated_;
  std::vector<Strip> strips_;
  int width_ = 0;
};

class Embedding : public Op {
 public:
  Embedding(std::shared_ptr<const Matrix> matrix, float scale)
      : Op("embedding", 1, 1), matrix_(std::move(matrix)), scale_(scale) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int32_t* token_ids = inputs[0]->indices(matrix_->outputs(), "a token id is outside the vocabulary");
    const int rows = int(inputs[0]->size()), width = matrix_->inputs();
    float* output = outputs[0]->resize_floats(rows, width);
    // A row is spread over its whole panel, so it costs many times its width.
    context.for_each_row(rows, width * 8, [&](size_t row) {
      float* target = output + row * width;
      context.kernels.unpack_row(matrix_->panel(token_ids[row] / kPanelWidth), token_ids[row] % kPanelWidth, width,
                                 target);
      context.kernels.scale(target, scale_, width, target);
    });
  }

 private:
  const std::shared_ptr<const Matrix> matrix_;
  const float scale_;
};

}  // namespace

std::shared_ptr<Op> make_linear(std::vector<Projection> projections, Activation activation) {
  return std::make_shared<Linear>(std::move(projections), activation, false);
}

std::shared_ptr<Op> make_gated_linear(Projection gate, Projection up, Activation activation) {
  return std::make_shared<Linear>(std::vector<Projection>{std::move(gate), std::move(up)}, activation, true);
}

std::shared_ptr<Op> make_embedding(std::shared_ptr<const Matrix> matrix, float scale) {
  return std::make_shared<Embedding>(std::move(matrix), scale);
}

}  // namespace octavo
