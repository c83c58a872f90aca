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
// Integer codes are interleaved a word of each output at a time.
constexpr int kWordBytes = kPanelWidth * 4;
// A codebook of quartets is padded to this many entries.
constexpr int kHalfTableSize = 512;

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
  // A table whose entries span no more than 7 bits, which some CPUs multiply faster. The packer chooses it.
  kSmallTable4,
  // These are expanded to 4 bits whenever a panel is opened: to kInt4, or to a table's codes.
  kInt1,
  kInt2,
  kInt3,
  kCodebook,
};

// kE8m0 is a float32's exponent. kUint4 has eight columns in a word, the first in its lowest bits.
enum class ScalarType { kFloat32, kFloat16, kBfloat16, kInt8, kUint8, kE4m3, kE8m0, kUint4 };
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
  Encoding encoding;  // after any expansion
  int inputs;         // with the padding
  int group_size;     // 16, or a multiple of the input unit
  int group_count;    // 0 for plain floats
  int zero_point;
  bool has_offsets;
  float scale_factor;
  uint8_t table[16];
  int unit_bytes;            // of one output's codes, as they are stored
  const uint32_t* codebook;  // or null
  int plane_count;
  Plane planes[7];  // in the order of their roles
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
