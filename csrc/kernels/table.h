// The border between the ops, which are compiled once, and the kernels, which are compiled for each
// instruction set. Only plain data crosses it. Kernels use no inline function from outside their own
// namespace, the standard library's included: the linker could keep the AVX-512 copy for everyone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/panels.h"

namespace octavo {

enum class Activation { kIdentity, kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kSigmoid };

// gate * sigmoid(alpha * gate) * (up + 1), where gate is held below `limit`, and up within it on both sides.
struct ClampedSwiglu {
  float alpha, limit;
};

// The first half of a low-rank update is stored as [rank / 4][input / 16][4][16], padded with zeros.
constexpr int kRankUnit = 4;
constexpr int kDownLine = 16;

struct LowRankHalf {
  const void* values;
  bool is_float16;
  int rank;
};

// The cache is stored as pages of 16 tokens of one head: keys as [dimension][token], then values as
// [token][dimension], their dimensions padded to a multiple of 16. In int16, a word holds two dimensions of a key, or
// two tokens of the values.
constexpr int kPageTokens = 16;
// These end a page of 16-bit numbers, as the bits of bfloat16. Those of float16 are powers of two, which give it the
// range of float32.
struct TokenScales {
  uint16_t keys[kPageTokens], values[kPageTokens];
};
// Keys are attended to in spans at fixed positions. Each span has a softmax of its own, and the spans
// are merged in order, whether one thread computed them or several.
constexpr int kSpanTokens = 256;
constexpr int kSpanPages = kSpanTokens / kPageTokens;
constexpr int kPagesAhead = 4;
// The most rows that meet a span in one task.
constexpr int kSpanRows = 48;
constexpr int kMaxHeadSize = 512;
// A constant, so that a tile of queries needs one address register.
constexpr int kQueryStride = kMaxHeadSize + 16;

enum class CacheType { kFloat32, kFloat16, kInt16, kFloat8E4m3, kFloat8E5m2 };

// `load_e4m3` gives numbers that are too small by this factor. Scales make up for it.
constexpr float kE4m3Factor = 256;

struct PageLayout {
  CacheType type;
  int head_size, padded_head_size;
  size_t key_bytes, value_bytes;
  // Keys and values are stored divided by these.
  float key_scale, value_scale;
};

// An unfinished softmax row: `padded_head_size` weighted sums of values, then these.
constexpr int kPartialMaximum = 0, kPartialTotal = 1, kPartialExtra = 16;

struct SpanTask {
  PageLayout layout;
  // Valid pointers to kSpanPages pages, and then to kPagesAhead of the span that is likely to come next.
  const uint8_t* const* pages;
  int rows;
  const float* queries;  // [rows][kQueryStride], from `prepare_query`
  // Each row sees the keys [first, end) of the span. Neither falls from one row to the next.
  const int* first;
  const int* end;
  float soft_cap;   // 0 for none
  float* partials;  // [rows][padded_head_size + kPartialExtra]
};

// For one family of cache types.
struct AttentionKernels {
  void (*write_page)(const PageLayout& layout, const float* key, const float* value, int token, uint8_t* page);
  void (*prepare_query)(const float* query, float factor, int size, float* prepared);
  void (*attend_span)(const SpanTask& task);
};

constexpr int kMaxConvolutionWidth = 32;

// One token: output = bias + the sum of inputs[tap] * weights[tap]
struct ConvolutionTask {
  const float* const* inputs;
  const float *weights, *bias;  // [width][channels] and [channels]
  int width, channels;
  float* output;
  // How far past the last input and the output to prefetch. No CPU foresees a stride as long as a row.
  size_t ahead;
};

// One token of the gated delta rule, for one head. Its query and key may have any length.
struct DeltaToken {
  const float *query, *key, *value;
  float* output;  // null for none
  float beta, decay;
};
constexpr int kDeltaTokens = 32;

// A head's state is stored as tiles of [key size][Kernels::delta_columns]. The last tile may be narrower.
struct DeltaTask {
  const DeltaToken* tokens;
  int count;  // 1 to kDeltaTokens
  int key_size;
  int first_column, end_column;  // borders of tiles
  // The head's state before the tokens and after them. They may be the same.
  const float* source;
  float* target;
  // How far past each query and key to prefetch, for the next task.
  size_t ahead;
};

struct Kernels {
  Product floats, integers;
  // output = activation(sums + bias) * (factors + factor_bias), for sums and factors of [rows][kPanelWidth].
  // All but the sums may be null.
  void (*finish_panel)(const float* sums, const float* bias, Activation activation, const float* factors,
                       const float* factor_bias, int rows, int columns, float* output, size_t output_stride);

  // Single rows.
  void (*add)(const float* left, const float* right, int width, float* output);
  void (*scale)(const float* input, float factor, int width, float* output);
  void (*add_scaled)(const float* input, float factor, int width, float* sums);
  // output = activation(gates) * factors. The factors may be null.
  void (*multiply)(const float* gates, Activation activation, const float* factors, int width, float* output);
  void (*clamped_swiglu)(const float* gates, const float* ups, ClampedSwiglu form, int width, float* output);
  void (*clamp_between)(const float* input, float low, float high, int width, float* output);
  // For each of `count` listed rows: narrow[row * stride + r] = scale * down[r] . input[row], up to the padded rank.
  void (*project_down)(const LowRankHalf& down, float scale, const float* input, int width, const int32_t* rows,
                       int count, float* narrow, size_t stride);
  // For each listed row: sums[row - first_row] += narrow[row * stride] @ up, which is [rank][kPanelWidth].
  void (*project_up)(const LowRankHalf& up, const float* narrow, size_t stride, const int32_t* rows, int count,
                     int first_row, float* sums);
  void (*cap)(const float* input, float limit, int width, float* output);
  // The bias may be null.
  void (*norm)(const float* input, const float* weight, const float* bias, float epsilon, bool centers, int width,
               float* output);
  // `angles` holds `pairs` cosines, then as many sines.
  void (*rotate)(const float* input, const float* angles, int pairs, int width, float* output);

  // Attention.
  AttentionKernels float_attention, integer_attention;
  void (*merge_partials)(const float* partials, int rows, int padded_head_size, float* states);

  // States.
  void (*convolve)(const ConvolutionTask& task);
  int delta_columns;
  void (*advance_delta_rule)(const DeltaTask& task);

  // Sampling.
  bool (*all_finite)(const float* values, int count);
  float (*maximum)(const float* values, int count);
  // Writes the indices, counted from `base`, of the values that reach `threshold`, and returns how many.
  int (*select_at_least)(const float* values, int count, float threshold, int base, int32_t* indices);
  // output = exp((values - shift) * factor). Returns the sum.
  double (*exponentiate)(const float* values, int count, float shift, float factor, float* output);
};

}  // namespace octavo
