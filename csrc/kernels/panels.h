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
// A product takes a panel in slices of this many inputs. What it unpacks from one stays in the first-level cache while
// all the rows pass.
constexpr int kSliceInputs = 512;
// Floats are widened in smaller pieces, and their groups lie within those.
constexpr int kFloatPiece = 128;
constexpr int kSmallestGroup = 16, kSuperblock = 256;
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
  // Tables whose entries span no more than 7 or 5 bits, which some CPUs multiply faster. The packer chooses them.
  kSmallTable4,
  kTinyTable4,
  // These are expanded to 4 bits one slice at a time: to kInt4, or to a table's codes.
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
  bool is_expanded;
  int inputs;      // with the padding
  int group_bits;  // A group has 2 ^ group_bits inputs, and divides a slice.
  int zero_point;
  bool has_offsets;
  // Whether the scales, and any offsets, are a byte for each group times a float16 for each superblock.
  bool has_k_levels;
  // Whether it is multiplied as superblocks.h says of Q4_K, or of Q6_K.
  bool has_superblocks, has_superblocks_of_halves;
  // Whether a float16 for each unit is all of its planes, as in Q4_0 and Q8_0.
  bool has_plain_scales;
  float scale_factor;
  uint8_t table[16];
  int unit_bytes;            // of one output's codes, as they are stored
  const uint32_t* codebook;  // or null
  int plane_count;           // 0 for plain floats
  Plane planes[7];           // in the order of their roles
  size_t codes_start, bytes;
};

// Multiplies one panel by prepared rows of input, which are [slice][row].
struct PanelTask {
  const PanelLayout& layout;
  const uint8_t* panel;
  const uint8_t* inputs;
  size_t slice_stride;
  int rows;
  float* sums;  // [rows][kPanelWidth]
};

// One family of products. Each row of input is prepared once, and then meets each panel.
struct Product {
  // Of one row's prepared slice.
  size_t slice_bytes;
  // Takes the `width` inputs of one slice. The rest of it is padding.
  void (*prepare_slice)(const PanelLayout& layout, const float* input, int width, uint8_t* slice);
  void (*multiply)(const PanelTask& task);
  // Writes the first `width` weights of one output.
  void (*unpack_row)(const PanelLayout& layout, const uint8_t* panel, int lane, int width, float* output);
};

}  // namespace octavo
