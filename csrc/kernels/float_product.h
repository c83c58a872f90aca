// Products of float32 activations with a panel of floats.
#pragma once

#include "kernels/groups.h"
#include "kernels/prefetch.h"

namespace octavo::OCTAVO_ISA {

// Three quarters of the registers hold sums, two vectors a row. The rest hold two vectors of weights,
// a broadcast input and a mask.
constexpr int kFloatRows = kRegisters * 3 / 8;

// The padding keeps a tile's rows out of each other's sets in the cache.
struct FloatSlice {
  float values[kSliceInputs + 16];
};

inline void prepare_floats(const PanelLayout& /*layout*/, const float* input, int width, uint8_t* slice) {
  float* values = reinterpret_cast<FloatSlice*>(slice)->values;
  for (int i = 0; i < (width + kInputUnit - 1) / kInputUnit * kInputUnit; i += kLanes)
    store(values + i, i < width ? load_up_to(input + i, width - i) : splat(0));
}

// Each reads the weights of kLanes outputs, from `output` on, for one input of a pair.
struct Float32Codes {
  static constexpr int kPairBytes = 2 * kPanelWidth * 4;
  static OCTAVO_INLINE Floats read(const uint8_t* pair, int which, int output) {
    return load(reinterpret_cast<const float*>(pair) + which * kPanelWidth + output);
  }
};
struct Float16Codes {
  static constexpr int kPairBytes = 2 * kPanelWidth * 2;
  static OCTAVO_INLINE Floats read(const uint8_t* pair, int which, int output) {
    return load_float16(pair + (which * kPanelWidth + output) * 2);
  }
};
struct Bfloat16Codes {
  static constexpr int kPairBytes = 2 * kPanelWidth * 2;
  static OCTAVO_INLINE Floats read(const uint8_t* pair, int which, int output) {
    return which == 0 ? load_first_bfloat16(pair + output * 4) : load_second_bfloat16(pair + output * 4);
  }
};
struct Float8Codes {
  static constexpr int kPairBytes = 2 * kPanelWidth;
  static OCTAVO_INLINE Floats read(const uint8_t* pair, int which, int output) {
    return load_e4m3(pair + which * kPanelWidth + output);
  }
};

template <typename Body>
OCTAVO_INLINE void with_float_codes(Encoding encoding, const Body& body) {
  if (encoding == Encoding::kFloat32) return body(Float32Codes{});
  if (encoding == Encoding::kFloat16) return body(Float16Codes{});
  if (encoding == Encoding::kFloat8) return body(Float8Codes{});
  body(Bfloat16Codes{});
}

// Few rows leave registers for more of the panel at once.
constexpr int vectors_of_tile(int rows) { return smaller(kPanelVectors, rows == 1 ? 8 : rows == 2 ? 4 : 2); }

// Adds the products of some inputs to `output`, times the `scales` if there are any. Each pair has kFetches prefetches.
template <typename Codes, int kRows, int kFetches>
OCTAVO_NOINLINE void float_tile(const uint8_t* codes, int inputs, const float* rows, const float* scales,
                                Prefetch& ahead, float* output) {
  constexpr int kVectors = vectors_of_tile(kRows), kStride = sizeof(FloatSlice) / sizeof(float);
  Prefetch later = ahead;
  OCTAVO_KEEP_LOOP for (int column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    Floats sums[kRows][kVectors];
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = scales ? splat(0) : load(output + row * kPanelWidth + column + v * kLanes);
      }
    }
    const uint8_t* pair = codes;
    OCTAVO_KEEP_LOOP for (const float* input = rows; input < rows + inputs; input += 2, pair += Codes::kPairBytes) {
      OCTAVO_UNROLL for (int fetch = 0; fetch < kFetches; ++fetch) later.next();
      OCTAVO_UNROLL for (int which = 0; which < 2; ++which) {
        Floats weights[kVectors];
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = Codes::read(pair, which, column + v * kLanes);
        OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats value = splat(input[row * kStride + which]);
          OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(weights[v], value, sums[row][v]);
        }
      }
    }
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int at = column + v * kLanes;
        float* target = output + row * kPanelWidth + at;
        store(target, scales ? multiply_add(sums[row][v], load(scales + at), load(target)) : sums[row][v]);
      }
    }
  }
  ahead = later;
}

struct FloatTile {
  void (*run)(const uint8_t*, int, const float*, const float*, Prefetch&, float*);
  int fetches_per_pair;
};

// One tile must fetch all the bytes, and several share that work.
template <typename Codes, bool kIsAlone>
FloatTile choose_float_tile(int rows) {
  FloatTile tile{};
  with_constant<kFloatRows>(rows, [&](auto count) {
    constexpr int kRows = larger(kIsAlone ? 1 : kFloatRows / 2, decltype(count)::value);
    constexpr int kPasses = kPanelVectors / vectors_of_tile(kRows);
    constexpr int kFetches = kIsAlone ? larger(1, Codes::kPairBytes / 64 / kPasses) : 1;
    tile = {float_tile<Codes, kRows, kFetches>, kFetches};
  });
  return tile;
}

template <typename Codes>
OCTAVO_NOINLINE void widen_weights(const uint8_t* pair, int inputs, float* wide) {
  OCTAVO_FORGET_MEMORY;
  for (; inputs > 0; inputs -= 2, pair += Codes::kPairBytes, wide += 2 * kPanelWidth) {
    OCTAVO_UNROLL for (int at = 0; at < 2 * kPanelWidth; at += kLanes) {
      store(wide + at, Codes::read(pair, at / kPanelWidth, at % kPanelWidth));
    }
  }
}

// For this many tiles, it pays to widen the weights once. A tile of 12 rows hides that work behind its products.
constexpr int kTilesToWiden = kRegisters == 16 ? 4 : INT32_MAX;

template <typename Codes>
void multiply_weights(const PanelTask& task) {
  const PanelLayout& layout = task.layout;
  const int tiles = (task.rows + kFloatRows - 1) / kFloatRows, rows = task.rows / tiles, taller = task.rows % tiles;
  const bool widens = tiles >= kTilesToWiden && Codes::kPairBytes < Float32Codes::kPairBytes;
  const bool is_scaled = layout.plane_count > 0;
  FloatTile tile_of[2];
  for (int extra = 0; extra <= (taller > 0); ++extra) {
    tile_of[extra] = widens      ? choose_float_tile<Float32Codes, false>(rows + extra)
                     : tiles > 1 ? choose_float_tile<Codes, false>(rows + extra)
                                 : choose_float_tile<Codes, true>(rows);
  }
  const int piece = widens || is_scaled ? kFloatPiece : kSliceInputs, run = is_scaled ? 1 << layout.group_bits : piece;
  const int passes = tiles * kPanelVectors / vectors_of_tile(rows);
  const PanelPrefetch prefetches(task, piece, passes, passes * tile_of[0].fetches_per_pair * kInputUnit / 2);
  const int pair_bytes = widens ? Float32Codes::kPairBytes : Codes::kPairBytes;

  alignas(64) float scales[kFloatPiece / kSmallestGroup * kPanelWidth], wide[kFloatPiece * kPanelWidth];
  memset(task.sums, 0, task.rows * kPanelWidth * sizeof(float));
  for (int first = 0; first < layout.inputs; first += piece) {
    const int inputs = smaller(piece, layout.inputs - first);
    if (is_scaled) decode_groups(layout, groups_of(layout, task.panel, first, inputs), scales, nullptr);
    const uint8_t* codes = task.panel + layout.codes_start + size_t(first / 2) * Codes::kPairBytes;
    if (widens) {
      widen_weights<Codes>(codes, inputs, wide);
      codes = reinterpret_cast<const uint8_t*>(wide);
    }
    Prefetch ahead = prefetches.from(first);
    const auto* slices = reinterpret_cast<const FloatSlice*>(task.inputs + first / kSliceInputs * task.slice_stride);
    for (int tile = 0, row = 0; tile < tiles; row += rows + (tile < taller), ++tile) {
      for (int input = 0; input < inputs; input += run) {
        tile_of[tile < taller].run(codes + input / 2 * pair_bytes, smaller(run, inputs - input),
                                   slices[row].values + first % kSliceInputs + input,
                                   is_scaled ? scales + (input >> layout.group_bits) * kPanelWidth : nullptr, ahead,
                                   task.sums + row * kPanelWidth);
      }
    }
  }
}

inline void multiply_floats(const PanelTask& task) {
  with_float_codes(task.layout.encoding, [&](auto codes) { multiply_weights<decltype(codes)>(task); });
}

inline void unpack_floats(const PanelLayout& layout, const uint8_t* panel, int lane, int width, float* output) {
  with_float_codes(layout.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    const uint8_t* pairs = panel + layout.codes_start;
    for (int i = 0; i < width; ++i) {
      float lanes[kLanes];
      store(lanes, Codes::read(pairs + size_t(i / 2) * Codes::kPairBytes, i % 2, lane - lane % kLanes));
      output[i] = lanes[lane % kLanes];
    }
  });
  float scales[kFloatPiece / kSmallestGroup * kPanelWidth];
  for (int first = 0; first < width && layout.plane_count > 0; first += kFloatPiece) {
    const int inputs = smaller(kFloatPiece, width - first);
    decode_groups(layout, groups_of(layout, panel, first, inputs), scales, nullptr);
    for (int i = 0; i < inputs; ++i) output[first + i] *= scales[(i >> layout.group_bits) * kPanelWidth + lane];
  }
}

}  // namespace octavo::OCTAVO_ISA
