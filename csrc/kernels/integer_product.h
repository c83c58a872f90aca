// Products of a panel of integer codes with activations that are rounded to int8.
//
// Activations are rounded in units of 32 within one token. Real models have outlier channels, which a scale
// for the whole token would let ruin the rest, and a scale across tokens would tie a token to its batch.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// A tile's rows meet a unit in bands, so that one band's scaling overlaps the next band's dot products. A band's
// integer sums take 8 registers. Where there are 32, 16 more hold the unit's codes for the later bands. The float sums
// stay in memory, as they change once a unit.
constexpr int kIntegerTileRows = kRegisters == 32 ? 16 : 4;
constexpr int kBandRows = 4;
// A tile of no more rows than this is one band, and holds its float sums too: 4 registers a row.
constexpr int kResidentRows = kRegisters == 32 ? 7 : 0;
constexpr int kQuartets = kInputUnit / 4;

// A tile is [unit][row] of these and then, for offsets, [group][row] of the activations' sums.
struct RoundedUnit {
  uint32_t quartets[kQuartets];
  float scale;
  // Minus the zero point times the sum of the activations: for the whole unit, or for each half of it.
  int32_t starts[2];
};

// Each reads one quartet of a unit's codes for kLanes outputs, a byte for each code.
template <int kWidth>
struct IntegerCodes {
  static constexpr int kBits = kWidth, kUnitBytes = kWidth * kWordBytes;

  static OCTAVO_INLINE Words read(const uint8_t* unit, int quartet, const uint8_t* /*table*/) {
    if constexpr (kWidth == 8) return load_words(unit + quartet * kWordBytes);
    const Words nibbles = load_words(unit + quartet / 2 * kWordBytes);
    const Words low = (quartet % 2 ? nibbles >> 4 : nibbles) & splat_word(0x0f0f0f0f);
    if constexpr (kWidth == 4) return low;
    constexpr int kExtra = kWidth - 4;
    const Words fields = load_words(unit + (4 + quartet * kExtra / 8) * kWordBytes);
    const int bit = quartet * kExtra % 8;
    return low |
           ((bit < 4 ? fields << (4 - bit) : fields >> (bit - 4)) & splat_word(0x10101010u * ((1 << kExtra) - 1)));
  }
};
template <int kEntryBits>
struct TableCodes {
  static constexpr int kBits = kEntryBits, kUnitBytes = IntegerCodes<4>::kUnitBytes;

  static OCTAVO_INLINE Words read(const uint8_t* unit, int quartet, const uint8_t* table) {
    return look_up(table, IntegerCodes<4>::read(unit, quartet, table));
  }
};

template <typename Body>
OCTAVO_INLINE void with_integer_codes(Encoding encoding, const Body& body) {
  if (encoding == Encoding::kInt4) return body(IntegerCodes<4>{});
  if (encoding == Encoding::kInt5) return body(IntegerCodes<5>{});
  if (encoding == Encoding::kInt6) return body(IntegerCodes<6>{});
  if (encoding == Encoding::kInt8) return body(IntegerCodes<8>{});
  // Where 8 bits need no centring, they are as fast as 7, and one kernel serves both.
  if (encoding == Encoding::kSmallTable4) return body(TableCodes<Dot<8>::kOrigin == 0 ? 8 : 7>{});
  body(TableCodes<8>{});
}

inline size_t integer_row_bytes(const PanelLayout& layout) {
  return layout.inputs / kInputUnit * sizeof(RoundedUnit) +
         (layout.has_offsets ? layout.group_count * sizeof(float) : 0);
}

constexpr int kUnitVectors = kInputUnit / kLanes;

// One vector of a unit that has `count` values, and zeros after them.
OCTAVO_INLINE Floats load_of_unit(const float* input, int count, int v) {
  return v * kLanes < count ? load_up_to(input + v * kLanes, count - v * kLanes) : splat(0);
}

OCTAVO_INLINE float largest_magnitude(const float* input, int count) {
  Floats largest = splat(0);
  OCTAVO_UNROLL for (int v = 0; v < kUnitVectors; ++v) largest = max(largest, abs(load_of_unit(input, count, v)));
  return max_lane(largest);
}

// Rounds up to 32 values, so that `limit` becomes 127, and gives the sums of the codes of the unit's 1 or 2 `parts`.
OCTAVO_INLINE void round_unit(const float* input, int count, float limit, int parts, RoundedUnit& unit, float* sums) {
  const Floats factor = splat(limit > 1e-30f ? 127 / limit : 0);
  Floats halves[2] = {splat(0), splat(0)};
  OCTAVO_UNROLL for (int v = 0; v < kUnitVectors; ++v) {
    const Floats whole = round_to_even(load_of_unit(input, count, v) * factor);
    store_int8(reinterpret_cast<uint8_t*>(unit.quartets) + v * kLanes, whole);
    halves[2 * v / kUnitVectors] = halves[2 * v / kUnitVectors] + whole;
  }
  sums[0] = sum_lanes(parts == 1 ? halves[0] + halves[1] : halves[0]);
  sums[1] = parts == 1 ? 0 : sum_lanes(halves[1]);
  // Integers cannot carry a NaN to the logits, so the scale does.
  const bool is_finite = (sums[0] + sums[1]) * 0 == 0;
  unit.scale = is_finite ? limit * (1.f / 127) : NAN;
  if (!is_finite) sums[0] = sums[1] = 0;
}

inline void prepare_integers(const PanelLayout& layout, const float* input, int rows, int width, uint8_t* tile) {
  int zero_point = layout.zero_point;
  with_integer_codes(layout.encoding, [&](auto codes) { zero_point -= Dot<decltype(codes)::kBits>::kOrigin; });
  const int units = layout.inputs / kInputUnit, parts = layout.group_size < kInputUnit ? 2 : 1;
  const int parts_per_group = layout.group_size * parts / kInputUnit;
  const bool has_offsets = layout.has_offsets;
  RoundedUnit* rounded = reinterpret_cast<RoundedUnit*>(tile);
  float* group_sums = reinterpret_cast<float*>(rounded + units * rows);
  if (has_offsets) memset(group_sums, 0, layout.group_count * rows * sizeof(float));
  for (int row = 0; row < rows; ++row, input += width) {
    // In a pass of its own: with the rounding, it makes a chain too long for the CPU to overlap with the next unit's.
    for (int index = 0; index < units; ++index) {
      rounded[index * rows + row].scale = largest_magnitude(input + index * kInputUnit, width - index * kInputUnit);
    }
    for (int index = 0; index < units; ++index) {
      RoundedUnit& unit = rounded[index * rows + row];
      float sums[2];
      round_unit(input + index * kInputUnit, width - index * kInputUnit, unit.scale, parts, unit, sums);
      for (int part = 0; part < parts; ++part) {
        unit.starts[part] = -zero_point * int(sums[part]);
        if (has_offsets) group_sums[(index * parts + part) / parts_per_group * rows + row] += sums[part] * unit.scale;
      }
    }
  }
}

// Adds to `sums`, for two vectors of outputs. A unit has kParts groups, or lies within one, and has kFetches
// prefetches.
template <typename Codes, int kRows, int kParts, int kFetches = Codes::kUnitBytes / 64>
OCTAVO_NOINLINE void integer_tile(const PanelLayout& layout, const uint8_t* codes, const float* scales,
                                  const RoundedUnit* tile, Prefetch& ahead, float* sums) {
  using Step = Dot<Codes::kBits>;
  const uint8_t* later = ahead.address;
  const size_t step = ahead.step * (Codes::kUnitBytes / 64) / kFetches;
  const int parts_per_group = layout.group_size * kParts / kInputUnit;
  int parts_left = parts_per_group;
  const RoundedUnit* end = tile + layout.inputs / kInputUnit * kRows;
  constexpr bool kIsResident = kRows <= kResidentRows;
  constexpr int kBands = kIsResident ? 1 : (kRows + kBandRows - 1) / kBandRows;
  Floats resident[kRows][2];
  OCTAVO_UNROLL for (int row = 0; row < (kIsResident ? kRows : 0); ++row) {
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) resident[row][v] = load(sums + row * kPanelWidth + v * kLanes);
  }
  OCTAVO_KEEP_LOOP for (; tile < end; tile += kRows, codes += Codes::kUnitBytes) {
    OCTAVO_UNROLL for (int part = 0; part < kParts; ++part) {
      OCTAVO_FORGET_MEMORY;
      typename Step::Codes held[kQuartets][2];
      const Floats weight_scales[2] = {load(scales), load(scales + kLanes)};
      OCTAVO_UNROLL for (int band = 0; band < kBands; ++band) {
        const int first_row = kRows * band / kBands, rows = kRows * (band + 1) / kBands - first_row;
        const RoundedUnit* units = tile + first_row;
        Words dots[(kRows + kBands - 1) / kBands][2];
        OCTAVO_UNROLL for (int row = 0; row < rows; ++row) {
          dots[row][0] = dots[row][1] = Step::begin(splat_word(units[row].starts[part]));
        }
        OCTAVO_UNROLL for (int quartet = part * kQuartets / kParts; quartet < (part + 1) * kQuartets / kParts;
                           ++quartet) {
          // Evenly through the unit, so that memory is never idle.
          constexpr int kTurns = kBands * kQuartets;
          const int turn = (part * kBands + band) * kQuartets / kParts + quartet % (kQuartets / kParts);
          OCTAVO_UNROLL for (int fetch = turn * kFetches / kTurns; fetch < (turn + 1) * kFetches / kTurns; ++fetch) {
            prefetch(later);
            later += step;
          }
          if (band == 0) {
            OCTAVO_UNROLL for (int v = 0; v < 2; ++v) {
              held[quartet][v] = Step::prepare(Codes::read(codes + v * sizeof(Words), quartet, layout.table));
            }
          }
          OCTAVO_UNROLL for (int row = 0; row < rows; ++row) {
            const Words activations = splat_word(units[row].quartets[quartet]);
            dots[row][0] = Step::add(dots[row][0], held[quartet][0], activations);
            dots[row][1] = Step::add(dots[row][1], held[quartet][1], activations);
          }
        }
        OCTAVO_UNROLL for (int row = 0; row < rows; ++row) {
          const Words start = splat_word(units[row].starts[part]);
          const Floats scale = splat(units[row].scale);
          OCTAVO_UNROLL for (int v = 0; v < 2; ++v) {
            const Floats product = Step::end(dots[row][v], start) * weight_scales[v];
            if constexpr (kIsResident) {
              resident[row][v] = multiply_add(product, scale, resident[row][v]);
            } else {
              float* sum = sums + (first_row + row) * kPanelWidth + v * kLanes;
              store(sum, multiply_add(product, scale, load(sum)));
            }
          }
        }
      }
      if (--parts_left == 0) {
        parts_left = parts_per_group;
        scales += kPanelWidth;
      }
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < (kIsResident ? kRows : 0); ++row) {
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) store(sums + row * kPanelWidth + v * kLanes, resident[row][v]);
  }
  ahead.address = later;
}

// Starts the sums of two vectors of outputs with what the offsets contribute.
template <int kRows>
OCTAVO_NOINLINE void begin_sums(const float* offsets, const float* group_sums, int group_count, float* output) {
  Floats sums[kRows][2];
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = splat(0);
  OCTAVO_KEEP_LOOP for (int group = 0; group < group_count; ++group, offsets += kPanelWidth, group_sums += kRows) {
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      OCTAVO_UNROLL for (int v = 0; v < 2; ++v) {
        sums[row][v] = multiply_add(load(offsets + v * kLanes), splat(group_sums[row]), sums[row][v]);
      }
    }
  }
  OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
    OCTAVO_UNROLL for (int v = 0; v < 2; ++v) store(output + row * kPanelWidth + v * kLanes, sums[row][v]);
  }
}

inline void multiply_integers(const Panel& panel, const uint8_t* bytes, int rows, Prefetch ahead, float* sums) {
  const PanelLayout& layout = panel.layout;
  const RoundedUnit* tile = reinterpret_cast<const RoundedUnit*>(bytes);
  const float* group_sums = reinterpret_cast<const float*>(tile + layout.inputs / kInputUnit * rows);
  ahead.step = divide_up(ahead.step, kPanelVectors / 2);
  with_constant<kIntegerTileRows>(rows, [&](auto count) {
    constexpr int kRows = decltype(count)::value;
    for (int output = 0; output < kPanelWidth; output += 2 * kLanes) {
      begin_sums<kRows>(panel.offsets + output, group_sums, layout.has_offsets ? layout.group_count : 0, sums + output);
      with_integer_codes(layout.encoding, [&](auto codes) {
        using Codes = decltype(codes);
        auto run = layout.group_size < kInputUnit ? integer_tile<Codes, kRows, 2> : integer_tile<Codes, kRows, 1>;
        // Where many tiles share the fetching of a panel, two prefetches a unit reach every line. Each costs a load.
        if constexpr (kRows == kResidentRows) {
          if (layout.group_size >= kInputUnit && ahead.step * (Codes::kUnitBytes / 64) <= 2 * 64) {
            run = integer_tile<Codes, kRows, 1, 2>;
          }
        }
        run(layout, panel.codes + output * 4, panel.scales + output, tile, ahead, sums + output);
      });
    }
  });
}

inline void unpack_integers(const Panel& panel, int lane, int width, float* output) {
  const PanelLayout& layout = panel.layout;
  with_integer_codes(layout.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    const uint8_t* unit = panel.codes + (lane - lane % kLanes) * 4;
    for (int first = 0; first < width; first += kInputUnit, unit += Codes::kUnitBytes) {
      uint8_t bytes[kQuartets][kLanes][4];
      OCTAVO_UNROLL for (int quartet = 0; quartet < kQuartets; ++quartet) {
        store_words(bytes[quartet], Codes::read(unit, quartet, layout.table));
      }
      for (int i = 0; i < smaller(kInputUnit, width - first); ++i) {
        const int group = (first + i) / layout.group_size * kPanelWidth + lane;
        const float scaled = float(bytes[i / 4][lane % kLanes][i % 4] - layout.zero_point) * panel.scales[group];
        output[first + i] = layout.has_offsets ? scaled + panel.offsets[group] : scaled;
      }
    }
  });
}

}  // namespace octavo::OCTAVO_ISA
