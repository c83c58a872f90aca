// Reads a weight from its file a panel at a time. A mapping would count as memory, and fault if the file shrank.
#pragma once

#include <stdexcept>

#include "ops/block_format.h"

namespace octavo {

// The file could not be read, or it holds a scale that is not finite.
struct ReadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Where one piece of every block lies.
struct FileRows {
  // A descriptor, or on Windows a handle.
  intptr_t file;
  uint64_t start, row_stride;
};

struct StoredRows {
  const BlockFormat& format;
  std::vector<FileRows> pieces;
  int rows, blocks;
  // The stored row of each output. Empty if they are in order.
  std::vector<int32_t> order;

  // It points to this.
  MatrixSource source() const;
  size_t scratch_bytes() const;
  // Sets the first `lanes` rows of each piece, which then lie in `scratch`. Returns whether the file had them.
  bool read(int first_row, int lanes, uint8_t* scratch, PanelRows* found) const;
};

}  // namespace octavo
