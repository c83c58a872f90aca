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
  Workload workload(int rows) const;
  // Which of the NUMA nodes in use holds a panel.
  int part_of(int panel) const { return memory_.part_of(panel); }

  // The size of a prepared row of input.
  size_t row_bytes() const { return ceil_div(columns_, kSliceInputs) * product_.slice_bytes; }
  bool takes_same_rows(const Matrix& other) const;
  // `prepared` holds `rows` of them.
  void prepare_row(const float* input, int row, int rows, uint8_t* prepared) const;
  // Writes sums[end_row - first_row][kPanelWidth].
  void multiply(int panel, const uint8_t* prepared, int rows, int first_row, int end_row, float* sums) const;

  // `scratch` holds ordering_floats().
  void read_row(int row, float* scratch, float* output) const;
  size_t ordering_floats() const { return input_order_.size(); }
  const uint8_t* panel_start(int index) const { return memory_.start(index); }
  size_t panel_bytes() const { return layout_.bytes; }

 private:
  const Product& product_;
  const int outputs_, inputs_;
  const std::vector<int32_t> input_order_;
  const int columns_;
  const PanelLayout layout_;
  PanelMemory memory_;
};

}  // namespace octavo
