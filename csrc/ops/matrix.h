#pragma once

#include <vector>

#include "ops/matrix_layout.h"

namespace octavo {

// A weight of [outputs][inputs], repacked into panels. It keeps nothing of the caller's.
class Matrix {
 public:
  Matrix(Context& context, MatrixSource source);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int panel_count() const { return ceil_div(outputs_, kPanelWidth); }
  size_t bytes() const { return layout_.bytes * panel_count(); }
  // Which of the NUMA nodes in use holds a panel.
  int part_of(int panel) const { return memory_.part_of(panel); }
  const Product& product() const { return product_; }

  // The size of a prepared row of input.
  size_t row_bytes() const { return row_bytes_; }
  bool takes_same_tiles(const Matrix& other) const;
  // `scratch` holds ordering_floats().
  void prepare_tile(const float* input, int rows, float* scratch, uint8_t* tile) const;
  size_t ordering_floats() const { return input_order_.size() * product_.tile_rows; }

  // `scratch` holds group_floats(), and must outlive the result.
  Panel open_panel(int index, float* scratch) const;
  size_t group_floats() const { return 2 * level_floats() + expanded_bytes_ / sizeof(float); }
  // What to prefetch during one of several passes over a panel.
  Prefetch prefetch(int index, int pass, int pass_count) const;

  // `scratch` holds group_floats() + ordering_floats().
  void read_row(int row, float* scratch, float* output) const;

 private:
  size_t level_floats() const { return size_t(layout_.group_count) * kPanelWidth; }
  const uint8_t* panel_start(int index) const { return memory_.start(index); }

  const Kernels& kernels_;
  const Product& product_;
  const int outputs_, inputs_;
  const std::vector<int32_t> input_order_;
  const int columns_;
  const PanelLayout layout_;
  const size_t row_bytes_;
  // Of an open panel's codes, or 0 if the kernels read them where they are.
  const size_t expanded_bytes_;
  PanelMemory memory_;
};

}  // namespace octavo
