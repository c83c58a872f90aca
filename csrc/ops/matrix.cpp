#include "ops/matrix.h"

#include "ops/panel_packing.h"

namespace octavo {

Matrix::Matrix(Context& context, MatrixSource source)
    : kernels_(context.kernels),
      product_(is_integer(source.encoding) ? kernels_.integers : kernels_.floats),
      outputs_(source.codes.rows),
      inputs_(source.inputs),
      input_order_(std::move(source.input_order)),
      columns_(input_order_.empty() ? inputs_ : int(input_order_.size())),
      layout_(lay_out(source, columns_)),
      row_bytes_(product_.row_bytes(layout_)),
      expanded_bytes_(is_expanded(source.encoding) ? size_t(layout_.inputs) / 2 * kPanelWidth : 0) {
  for (int32_t input : input_order_) require(input >= -1 && input < inputs_, "the input order is out of range");
  memory_ = context.panels.allocate(context.pool, panel_count(), layout_.bytes);
  fill_panels(context, source, layout_, memory_);
}

bool Matrix::takes_same_tiles(const Matrix& other) const {
  if (&product_ != &other.product_ || input_order_ != other.input_order_) return false;
  const PanelLayout& theirs = other.layout_;
  return !is_integer(layout_.encoding) ||
         (layout_.encoding == theirs.encoding && layout_.zero_point == theirs.zero_point &&
          layout_.group_size == theirs.group_size && layout_.has_offsets == theirs.has_offsets);
}

void Matrix::prepare_tile(const float* input, int rows, float* scratch, uint8_t* tile) const {
  if (!input_order_.empty()) {
    float* target = scratch;
    for (int row = 0; row < rows; ++row, input += inputs_) {
      for (int32_t source : input_order_) *target++ = source < 0 ? 0 : input[source];
    }
    input = scratch;
  }
  product_.prepare_tile(layout_, input, rows, columns_, tile);
}

Panel Matrix::open_panel(int index, float* scratch) const {
  float* offsets = scratch + level_floats();
  kernels_.decode_groups(layout_, panel_start(index), scratch, offsets);
  const uint8_t* codes = panel_start(index) + layout_.codes_start;
  if (expanded_bytes_ == 0) return {layout_, codes, scratch, offsets};
  uint8_t* nibbles = reinterpret_cast<uint8_t*>(offsets + level_floats());
  kernels_.expand_codes(layout_, codes, nibbles);
  return {layout_, nibbles, scratch, offsets};
}

Prefetch Matrix::prefetch(int index, int pass, int pass_count) const {
  if (pass_count == 1 && expanded_bytes_ == 0) return {panel_start(index) + layout_.codes_start + kPrefetchBytes, 64};
  // Only the first pass or the expansion would touch memory, so each pass prefetches a part of the next panel.
  const size_t part = layout_.bytes / pass_count;
  const size_t lines = (expanded_bytes_ > 0 ? expanded_bytes_ : layout_.bytes - layout_.codes_start) / 64;
  return {panel_start(index + 1) + pass * part, (part + lines - 1) / lines};
}

void Matrix::read_row(int row, float* scratch, float* output) const {
  const Panel panel = open_panel(row / kPanelWidth, scratch);
  if (input_order_.empty()) return product_.unpack_row(panel, row % kPanelWidth, inputs_, output);
  float* stored = scratch + group_floats();
  product_.unpack_row(panel, row % kPanelWidth, columns_, stored);
  std::fill_n(output, inputs_, 0.f);
  for (int i = 0; i < columns_; ++i) {
    if (input_order_[i] >= 0) output[input_order_[i]] += stored[i];
  }
}

}  // namespace octavo
