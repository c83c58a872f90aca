// How matrices are stored, and what a product takes. Plain data, like all of table.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo {

// A matrix is stored as panels of 32 outputs. A vector lane owns one output and sums over the inputs
// in order, so a result depends neither on the tile that holds it nor on the thread that computes it.
constexpr int kPanelWidth = 32;
// Stored rows are padded with zeros to a multiple of this.
constexpr int kInputUnit = 32;

enum class Encoding {
  kFloat32,   // [input][output]
  kFloat16,   // [input][output]
  kBfloat16,  // [input / 2][output][2]: a shift widens the first of a pair, and a mask the second
  kFloat8,    // [input][output] of e4m3
  // These multiply activations that are rounded to int8. [word][output], in the words of weights/codes.py.
  kInt4,
  kInt5,
  kInt6,
  kInt8,
  kTable4,
};

enum class ScalarType { kFloat32, kFloat16, kBfloat16, kInt8, kUint8 };
enum class Role { kScale, kOffset, kZeroPoint };

// A number for each output and each group of inputs, stored in the panel as [column][output].
struct Plane {
  Role role;
  ScalarType type;
  int columns;
  int groups_per_column;
  size_t start;
};

// A panel holds its planes and then its codes, so that a product reads one stream of memory.
// A weight is (code - zero_point) * scale + offset, where `decode_groups` makes the last two from the planes.
struct PanelLayout {
  Encoding encoding;
  int inputs;       // with the padding
  int group_size;   // 16, or a multiple of the input unit
  int group_count;  // 0 for plain floats
  int zero_point;
  bool has_offsets;
  float scale_factor;
  uint8_t table[16];
  int plane_count;
  Plane planes[5];  // in the order of their roles
  size_t codes_start, bytes;
};

struct Panel {
  const PanelLayout& layout;
  const uint8_t* codes;
  // [group][output]
  const float* scales;
  const float* offsets;
};

// What a product prefetches: for each 64 bytes of codes that it reads, it moves `step` bytes on.
struct Prefetch {
  const uint8_t* address;
  size_t step;
};
// How far one pass through memory looks ahead.
constexpr int kPrefetchBytes = 4096;

// One family of products. Rows of input are prepared in tiles once, and each tile then meets each panel.
struct Product {
  // The most rows in a tile: where one tile takes them all, and where it cannot. The second is no larger.
  int tile_rows, repeated_tile_rows;
  size_t (*row_bytes)(const PanelLayout& layout);
  void (*prepare_tile)(const PanelLayout& layout, const float* input, int rows, int width, uint8_t* tile);
  // Writes sums[rows][kPanelWidth].
  void (*multiply)(const Panel& panel, const uint8_t* tile, int rows, Prefetch ahead, float* sums);
  // Writes the first `width` weights of one output.
  void (*unpack_row)(const Panel& panel, int lane, int width, float* output);
};

}  // namespace octavo
