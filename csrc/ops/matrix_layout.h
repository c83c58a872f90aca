// Checks a caller's weight, and plans its panels.
#pragma once

#include <vector>

#include "runtime/context.h"

namespace octavo {

// A caller's two-dimensional array, as rows of bytes.
struct ByteRows {
  const uint8_t* data;
  int rows;
  size_t row_bytes;
};

struct PlaneSource {
  Role role;
  ScalarType type;
  int group_size;
  ByteRows values;
};

struct StoredRows;

// A weight in one of the forms of weights/forms.py.
struct MatrixSource {
  Encoding encoding;
  int inputs;
  ByteRows codes;
  std::vector<PlaneSource> planes;
  int zero_point;
  std::vector<float> table;
  std::vector<int32_t> input_order;
  std::vector<int32_t> codebook = {};
  // If the weight is still in its file. `codes` and `planes` then have their shapes, and no data.
  const StoredRows* stored = nullptr;
};

inline bool is_integer(Encoding encoding) { return encoding >= Encoding::kInt4; }

// The bytes that stay together when outputs are interleaved.
int element_bytes(Encoding encoding);
int element_bytes(ScalarType type);

// `columns` counts the stored ones.
PanelLayout lay_out(const MatrixSource& source, int columns);

}  // namespace octavo
