#include "ops/linear.h"

#include <climits>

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
      const Updates* updates = updates_.emplace_back(projection.updates.get());
      require(!updates || (updates->outputs == matrix.outputs() && updates->inputs == matrix.inputs()),
              "updates must have the shape of their matrix");
      if (projection.bias.empty()) continue;
      require(int(projection.bias.size()) == matrix.outputs(), "a bias must have a value for each output");
      projection.bias.resize(size_t(matrix.panel_count()) * kPanelWidth);
    }
    for (const Projection& projection : projections_) {
      const auto same = std::find_if(formats_.begin(), formats_.end(),
                                     [&](const Matrix* other) { return other->takes_same_tiles(*projection.matrix); });
      format_of_.push_back(int(same - formats_.begin()));
      if (same == formats_.end()) formats_.push_back(projection.matrix.get());
      group_floats_ = std::max(group_floats_, projection.matrix->group_floats());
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
    const int rows = inputs[0]->rows();
    require(inputs[0]->width() == first().inputs(), "the input's width does not match the matrix");
    const float* input = inputs[0]->floats();
    float* output = outputs[0]->resize_floats(rows, width_);
    if (rows == 0) return;

    int tile_rows = INT_MAX;
    size_t row_bytes = 0;
    for (const Matrix* format : formats_) {
      const Product& product = format->product();
      tile_rows = std::min(tile_rows, rows <= product.tile_rows ? product.tile_rows : product.repeated_tile_rows);
      row_bytes += format->row_bytes();
    }
    const RowPlan plan(rows, tile_rows, row_bytes);
    const UpdatePass updates(context, updates_, rows);
    const std::vector<uint8_t*> tiles = prepare(context, plan, updates, input, row_bytes);

    const size_t sum_count = size_t(plan.most_block_rows) * kPanelWidth;
    context.reserve_for_threads(2 * sum_count + group_floats_);
    const int strip_count = int(strips_.size());
    context.pool.for_each(plan.blocks * strip_count, [&](int task, int thread) {
      const Strip& strip = strips_[task % strip_count];
      const int block = task / strip_count, first_tile = plan.first_tile(block), end_tile = plan.first_tile(block + 1);
      const int first_row = plan.tile_start(first_tile);
      float* sums = context.floats_of(thread);
      float* factors = gated_ ? sums + sum_count : nullptr;

      // Returns the strip's bias.
      const auto multiply = [&](int index, float* target) {
        const Matrix* matrix = projections_[index].matrix.get();
        const std::vector<float>& bias = projections_[index].bias;
        const Panel panel = matrix->open_panel(strip.panel, sums + 2 * sum_count);
        for (int tile = first_tile; tile < end_tile; ++tile) {
          const int start = plan.tile_start(tile);
          matrix->product().multiply(panel, tiles[format_of_[index]] + start * matrix->row_bytes(),
                                     plan.tile_start(tile + 1) - start,
                                     matrix->prefetch(strip.panel, tile - first_tile, end_tile - first_tile),
                                     target + (start - first_row) * kPanelWidth);
        }
        updates.add_to_panel(index, strip.panel, first_row, plan.tile_start(end_tile), target);
        return bias.empty() ? nullptr : bias.data() + strip.panel * kPanelWidth;
      };
      const float* bias = multiply(strip.projection, sums);
      const float* factor_bias = gated_ ? multiply(1, factors) : nullptr;
      kernels.finish_panel(sums, bias, activation_, factors, factor_bias, plan.tile_start(end_tile) - first_row,
                           strip.columns, output + size_t(first_row) * width_ + strip.first_column, width_);
    });
  }

 private:
  // The output columns that one panel makes.
  struct Strip {
    int projection, panel, first_column, columns;
  };

  // Returns the tiles of each format. The updates' first halves read the same rows, so they run in the same parallel
  // loop.
  std::vector<uint8_t*> prepare(Context& context, const RowPlan& plan, const UpdatePass& updates, const float* input,
                                size_t row_bytes) const {
    std::vector<uint8_t*> tiles;
    uint8_t* next = context.shared_scratch.reserve<uint8_t>(plan.rows * row_bytes);
    for (const Matrix* format : formats_) {
      tiles.push_back(next);
      next += plan.rows * format->row_bytes();
      context.reserve_for_threads(format->ordering_floats());
    }
    context.pool.for_each(plan.tiles + updates.task_count(), [&](int tile, int thread) {
      if (tile >= plan.tiles) return updates.project_down(tile - plan.tiles, input);
      const size_t start = plan.tile_start(tile);
      for (size_t i = 0; i < formats_.size(); ++i) {
        formats_[i]->prepare_tile(input + start * first().inputs(), int(plan.tile_start(tile + 1) - start),
                                  context.floats_of(thread), tiles[i] + start * formats_[i]->row_bytes());
      }
    });
    return tiles;
  }

  const Matrix& first() const { return *projections_[0].matrix; }

  std::vector<Projection> projections_;
  std::vector<const Updates*> updates_;
  const Activation activation_;
  const bool gated_;
  // Matrices that take the same tiles share them. The first of each kind represents it.
  std::vector<const Matrix*> formats_;
  std::vector<int> format_of_;
  size_t group_floats_ = 0;
  std::vector<Strip> strips_;
  int width_ = 0;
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
    context.reserve_for_threads(matrix_->group_floats() + matrix_->ordering_floats());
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
  return std::make_shared<Linear>(std::move(projections), activation, false);
}

std::shared_ptr<Op> make_gated_linear(Projection gate, Projection up, Activation activation) {
  return std::make_shared<Linear>(std::vector<Projection>{std::move(gate), std::move(up)}, activation, true);
}

std::shared_ptr<Op> make_embedding(std::shared_ptr<const Matrix> matrix, float scale, std::optional<int> first_row) {
  return std::make_shared<Embedding>(std::move(matrix), scale, first_row);
}

}  // namespace octavo
