#pragma once

#include "runtime/context.h"

namespace octavo {

// A caller's two-dimensional array, as rows of bytes.
struct ByteRows {
  const uint8_t* data;
  int rows;
  size_t row_bytes;
};

// A weight of [outputs][inputs], repacked into panels. It keeps nothing of the caller's.
class Matrix {
 public:
  Matrix(Context& context, Encoding encoding, int inputs, const ByteRows& codes);

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int padded_inputs() const { return round_up(inputs_, kInputUnit); }
  int panel_count() const { return ceil_div(outputs_, kPanelWidth); }
  Panel panel(int index) const { return {encoding_, padded_inputs(), codes_.get() + index * panel_bytes_}; }

 private:
  Encoding encoding_;
  int outputs_, inputs_;
  size_t panel_bytes_;
  Bytes codes_;
};

}  // namespace octavo
