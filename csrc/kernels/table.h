// The border between the ops, which are compiled once, and the kernels, which are compiled for each
// instruction set. Only plain data crosses it. Kernels use no inline function from outside their own
// namespace, the standard library's included: the linker could keep the AVX-512 copy for everyone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo {

enum class Activation { kIdentity, kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu };

// A matrix is stored as panels of 32 outputs. A vector lane owns one output and sums over the inputs
// in order, so a result depends neither on the tile that holds it nor on the thread that computes it.
constexpr int kPanelWidth = 32;
// Stored rows are padded with zeros to a multiple of this.
constexpr int kInputUnit = 32;

enum class Encoding {
  kFloat32,   // [input][output]
  kFloat16,   // [input][output]
  kBfloat16,  // [input / 2][output][2]: a shift widens the first of a pair, and a mask the second
};

struct Panel {
  Encoding encoding;
  int inputs;
  const uint8_t* codes;
};

// The cache is stored as pages of 16 tokens of one head: keys as [dimension][token], then values as
// [token][dimension], their dimensions padded to a multiple of 16.
constexpr int kPageTokens = 16;
// Keys are attended to in spans at fixed positions. Each span has a softmax of its own, and the spans
// are merged in order, whether one thread computed them or several.
constexpr int kSpanTokens = 256;
constexpr int kSpanPages = kSpanTokens / kPageTokens;
constexpr int kPagesAhead = 4;
constexpr int kMaxHeadSize = 512;
// A constant, so that a tile of queries needs one address register.
constexpr int kQueryStride = kMaxHeadSize + 16;

enum class CacheType { kFloat32, kFloat16 };

struct PageLayout {
  CacheType type;
  int head_size, padded_head_size;
  size_t key_bytes;
};

// An unfinished softmax row: `padded_head_size` weighted sums of values, then these.
constexpr int kPartialMaximum = 0, kPartialTotal = 1, kPartialExtra = 16;

struct SpanTask {
  PageLayout layout;
  // kSpanPages + kPagesAhead pointers, all valid. Those past the span are only prefetched.
  const uint8_t* const* pages;
  int rows;
  const float* queries;  // [rows][kQueryStride], already scaled
  // Each row sees the keys [first, end) of the span. Neither falls from one row to the next.
  const int* first;
  const int* end;
  float soft_cap;   // 0 for none
  float* partials;  // [rows][padded_head_size + kPartialExtra]
};

struct Kernels {
  // Matrix products. Rows of input are copied into tiles once, and each tile then meets each panel.
  int float_tile_rows;
  void (*pack_float_tile)(const float* input, int rows, int width, int padded_width, float* tile);
  void (*multiply_floats)(const Panel& panel, const float* tile, int rows, float* sums);
  // output = activation(sums + bias) * (factors + factor_bias), for sums and factors of [rows][kPanelWidth].
  // All but the sums may be null.
  void (*finish_panel)(const float* sums, const float* bias, Activation activation, const float* factors,
                       const float* factor_bias, int rows, int columns, float* output, size_t output_stride);
  void (*unpack_row)(const Panel& panel, int lane, int width, float* output);

  // Single rows.
  void (*add)(const float* left, const float* right, int width, float* output);
  void (*scale)(const float* input, float factor, int width, float* output);
  void (*rms_norm)(const float* input, const float* weight, float epsilon, int width, float* output);
  // `angles` holds `pairs` cosines, then as many sines.
  void (*rotate)(const float* input, const float* angles, int pairs, int width, float* output);

  // Attention.
  void (*write_page)(const PageLayout& layout, const float* key, const float* value, int token, uint8_t* page);
  void (*attend_span)(const SpanTask& task);
  void (*merge_partial)(const float* partial, int padded_head_size, float* state);

  // Sampling.
  bool (*all_finite)(const float* values, int count);
  float (*maximum)(const float* values, int count);
  // Writes the indices, counted from `base`, of the values that reach `threshold`, and returns how many.
  int (*select_at_least)(const float* values, int count, float threshold, int base, int32_t* indices);
  // output = exp((values - shift) * factor). Returns the sum.
  double (*exponentiate)(const float* values, int count, float shift, float factor, float* output);
};

}  // namespace octavo
