// Products of float32 activations with a panel of floats.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Three quarters of the registers hold sums, two vectors a row. The rest hold two vectors of weights,
// a broadcast input and a mask.
constexpr int kFloatTileRows = kRegisters * 3 / 8;
// A tile is [input / 16][row][16], so that every row is a constant offset from one pointer.
constexpr int kLineFloats = 16;

inline size_t float_row_bytes(const PanelLayout& layout) { return layout.inputs * sizeof(float); }

inline void prepare_floats(const PanelLayout& layout, const float* input, int rows, int width, uint8_t* bytes) {
  float* tile = reinterpret_cast<float*>(bytes);
  for (int line = 0; line < layout.inputs; line += kLineFloats) {
    for (int row = 0; row < rows; ++row) {
      for (int i = line; i < line + kLineFloats; i += kLanes, tile += kLanes) {
        store(tile, i < width ? load_up_to(input + size_t(row) * width + i, width - i) : splat(0));
      }
    }
  }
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

// Writes the sums over some inputs or, with `scales`, scales them and adds them to the output.
template <typename Codes, int kRows, int kVectors>
OCTAVO_NOINLINE void float_tile(const uint8_t* codes, int inputs, int first_output, const float* tile,
                                const float* scales, Prefetch& ahead, float* output) {
  Floats sums[kRows][kVectors];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = splat(0);
  }
  const uint8_t* later = ahead.address;
  const size_t step = ahead.step;
  for (int line = 0; line < inputs; line += kLineFloats, tile += (kRows - 1) * kLineFloats) {
    OCTAVO_KEEP_LOOP for (const float* end = tile + kLineFloats; tile < end; tile += 2, codes += Codes::kPairBytes) {
      OCTAVO_UNROLL for (int byte = 0; byte < Codes::kPairBytes; byte += 64, later += step) prefetch(later);
      OCTAVO_UNROLL for (int which = 0; which < 2; ++which) {
        Floats weights[kVectors];
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
            Codes::read(codes, which, first_output + v * kLanes);
        OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
          const Floats input = splat(tile[row * kLineFloats + which]);
          OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(weights[v], input, sums[row][v]);
        }
      }
    }
  }
  ahead.address = later;
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int column = first_output + v * kLanes;
      float* target = output + row * kPanelWidth + column;
      store(target, scales ? multiply_add(sums[row][v], load(scales + column), load(target)) : sums[row][v]);
    }
  }
}

inline void multiply_floats(const Panel& panel, const uint8_t* bytes, int rows, Prefetch ahead, float* sums) {
  const PanelLayout& layout = panel.layout;
  const float* tile = reinterpret_cast<const float*>(bytes);
  const bool is_scaled = layout.group_count > 0;
  if (is_scaled) memset(sums, 0, rows * kPanelWidth * sizeof(float));
  with_float_codes(layout.encoding, [&](auto codes) {
    with_constant<kFloatTileRows>(rows, [&](auto count) {
      using Codes = decltype(codes);
      constexpr int kRows = decltype(count)::value;
      // Few rows leave registers for more of the panel at once.
      constexpr int kVectors = smaller(kPanelVectors, kRows == 1 ? 8 : kRows == 2 ? 4 : 2);
      ahead.step = divide_up(ahead.step, kPanelVectors / kVectors);
      for (int output = 0; output < kPanelWidth; output += kVectors * kLanes) {
        const float* scales = panel.scales;
        for (int input = 0; input < layout.inputs; input += layout.group_size, scales += kPanelWidth) {
          float_tile<Codes, kRows, kVectors>(panel.codes + size_t(input / 2) * Codes::kPairBytes,
                                             smaller(layout.group_size, layout.inputs - input), output,
                                             tile + input * kRows, is_scaled ? scales : nullptr, ahead, sums);
        }
      }
    });
  });
}

inline void unpack_floats(const Panel& panel, int lane, int width, float* output) {
  with_float_codes(panel.layout.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    for (int i = 0; i < width; ++i) {
      float lanes[kLanes];
      store(lanes, Codes::read(panel.codes + size_t(i / 2) * Codes::kPairBytes, i % 2, lane - lane % kLanes));
      output[i] = lanes[lane % kLanes];
    }
  });
  if (panel.layout.group_count == 0) return;
  for (int i = 0; i < width; ++i) output[i] *= panel.scales[i / panel.layout.group_size * kPanelWidth + lane];
}

}  // namespace octavo::OCTAVO_ISA
