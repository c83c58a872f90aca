#include "ops/matrix.h"

#include "ops/panel_packing.h"

namespace octavo {

Matrix::Matrix(Context& context, MatrixSource source)
    : product_(is_integer(source.encoding) ? context.kernels.integers : context.kernels.floats),
      outputs_(source.codes.rows),
      inputs_(source.inputs),
      input_order_(std::move(source.input_order)),
      columns_(input_order_.empty() ? inputs_ : int(input_order_.size())),
      layout_(lay_out(source, columns_)) {
  for (int32_t input : input_order_) require(input >= -1 && input < inputs_, "the input order is out of range");
  memory_ = context.panels.allocate(context.pool, panel_count(), layout_.bytes);
  fill_panels(context, source, layout_, memory_);
}

Workload Matrix::workload(int rows) const {
  const Encoding encoding = layout_.encoding;
  const Arithmetic arithmetic = !is_integer(encoding) ? Arithmetic::kFloat32
                                : encoding == Encoding::kInt8 || encoding == Encoding::kTable4
                                    ? Arithmetic::kInt8
                                    : Arithmetic::kNarrowCodes;
  return {double(bytes()), arithmetic, double(rows) * outputs_ * inputs_};
}

bool Matrix::takes_same_rows(const Matrix& other) const {
  if (&product_ != &other.product_ || input_order_ != other.input_order_) return false;
  const PanelLayout& theirs = other.layout_;
  return !is_integer(layout_.encoding) ||
         (layout_.encoding == theirs.encoding && layout_.zero_point == theirs.zero_point &&
          layout_.group_bits == theirs.group_bits && layout_.has_superblocks == theirs.has_superblocks);
}

void Matrix::prepare_row(const float* input, int row, int rows, uint8_t* prepared) const {
  float ordered[kSliceInputs];
  prepared += row * product_.slice_bytes;
  for (int first = 0; first < columns_; first += kSliceInputs, prepared += rows * product_.slice_bytes) {
    const int width = std::min(kSliceInputs, columns_ - first);
    for (int i = 0; i < width && !input_order_.empty(); ++i) {
      ordered[i] = input_order_[first + i] < 0 ? 0 : input[input_order_[first + i]];
    }
    product_.prepare_slice(layout_, input_order_.empty() ? input + first : ordered, width, prepared);
  }
}

void Matrix::multiply(int panel, const uint8_t* prepared, int rows, int first_row, int end_row, float* sums) const {
  product_.multiply({layout_, panel_start(panel), prepared + first_row * product_.slice_bytes,
                     rows * product_.slice_bytes, end_row - first_row, sums});
}

void Matrix::read_row(int row, float* scratch, float* output) const {
  float* stored = input_order_.empty() ? output : scratch;
  product_.unpack_row(layout_, panel_start(row / kPanelWidth), row % kPanelWidth, columns_, stored);
  if (input_order_.empty()) return;
  std::fill_n(output, inputs_, 0.f);
  for (int i = 0; i < columns_; ++i) {
    if (input_order_[i] >= 0) output[input_order_[i]] += stored[i];
  }
}

}  // namespace octavo
