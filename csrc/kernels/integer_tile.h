// Multiplies one slice of a panel's codes by a few rows, for some vectors of outputs.
#pragma once

#include <type_traits>

#include "kernels/superblocks.h"
#include "kernels/winograd.h"

namespace octavo::OCTAVO_ISA {

// A tile has a few vectors of integer sums for each row. One of up to kResidentRows holds its scaled sums in registers
// too.
constexpr int kIntegerRows = 6;
// AVX2 holds each vector of 8-bit codes in two registers, which leaves fewer for the sums.
template <typename Codes>
constexpr int kTileRows = sizeof(typename Dot<Codes::kBits>::Codes) > sizeof(Words) ? 4 : kIntegerRows;
constexpr int kResidentRows = kRegisters == 32 ? 6 : 2;

// A lone row has the registers for a whole panel, and so reads memory in order. Where each pass takes every other
// line, Zen 3 reads 28 GB/s and not 40.
constexpr int vectors_of(int rows) { return rows == 1 ? smaller(kPanelVectors, 4) : 2; }
constexpr int passes_of(int rows) { return kPanelVectors / vectors_of(rows); }

// One slice of a panel, ready for the tiles.
struct IntegerSlice {
  alignas(64) float scales[kSliceGroups * kPanelWidth], offsets[kSliceGroups * kPanelWidth];
  // In the place of those two.
  alignas(64) Superblock superblocks[kSliceInputs / kSuperblock];
  alignas(64) mutable float superblock_sums[kIntegerRows * kPanelWidth];
  const PanelLayout* layout;
  const uint8_t *panel, *codes;
  int first_unit, units;
  int offset_count;  // of groups, or 0
};

// A tile's sums, in registers or else in a table of [row][kPanelWidth].
template <int kRows, bool kIsResident = (kRows <= kResidentRows), typename Vector = Floats>
struct TileSums {
  static constexpr int kVectors = vectors_of(kRows);
  float* table;
  Vector held[kRows][kVectors];

  OCTAVO_INLINE Vector get(int row, int v) const {
    if constexpr (kIsResident) {
      return held[row][v];
    } else if constexpr (std::is_same_v<Vector, Words>) {
      return load_words(table + row * kPanelWidth + v * kLanes);
    } else {
      return load(table + row * kPanelWidth + v * kLanes);
    }
  }
  OCTAVO_INLINE void set(int row, int v, Vector sums) {
    if constexpr (kIsResident) {
      held[row][v] = sums;
    } else if constexpr (std::is_same_v<Vector, Words>) {
      store_words(table + row * kPanelWidth + v * kLanes, sums);
    } else {
      store(table + row * kPanelWidth + v * kLanes, sums);
    }
  }
  template <typename Make>
  OCTAVO_INLINE void set_each(const Make& make) {
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) set(row, v, make(row, v));
    }
  }
};

// Calls add(unit, part, integer sums) for the units [first, end). Each has kFetches prefetches.
template <typename Codes, int kRows, Scaling kScaling, int kFetches, typename Add>
OCTAVO_INLINE void sum_units(const IntegerSlice& slice, size_t output, const RoundedSlice* rows, size_t first,
                             size_t end, Prefetch& ahead, const Add& add) {
  constexpr int kParts = parts_of(kScaling);
  const uint8_t *codes = slice.codes + first * Codes::kUnitBytes + output * 4, *table = slice.layout->table;
  OCTAVO_KEEP_LOOP for (size_t unit = first; unit < end; ++unit, codes += Codes::kUnitBytes) {
    OCTAVO_UNROLL for (int part = 0; part < kParts; ++part) {
      OCTAVO_FORGET_MEMORY;
      Words dots[kRows][vectors_of(kRows)];
      sum_part<kScaling, kFetches>(Codes{}, codes, table, rows, unit, part, ahead, dots);
      add(unit, part, dots);
    }
  }
}

template <typename Codes, int kRows, Scaling kScaling, int kFetches, typename Block>
OCTAVO_INLINE void add_superblock(const IntegerSlice& slice, const Block& block, size_t output,
                                  const RoundedSlice* rows, size_t first, Prefetch& ahead,
                                  TileSums<kRows, false>& totals) {
  constexpr int kVectors = vectors_of(kRows);
  using Sum = std::conditional_t<kScaling == Scaling::kSuperblocks, Words, Floats>;
  TileSums<kRows, (kRows <= kResidentRows), Sum> sums{slice.superblock_sums, {}};
  sums.set_each([](int, int) { return Sum{}; });
  sum_units<Codes, kRows, kScaling, kFetches>(
      slice, output, rows, first, first + kSuperblockUnits, ahead,
      [&](size_t unit, int part, const auto& dots) OCTAVO_INLINE_LAMBDA {
        Floats scales[kVectors];
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
          scales[v] = block.scale((unit - first) * parts_of(kScaling) + part, output + v * kLanes);
        }
        sums.set_each([&](int row, int v) {
          if constexpr (kScaling == Scaling::kSuperblocks) {
            return add_scaled_dots(sums.get(row, v), dots[row][v], as_words(scales[v]));
          } else {
            return multiply_add(scale_half_unit<Dot<Codes::kBits>>(dots[row][v], scales[v]),
                                splat(rows[row].scales[unit]), sums.get(row, v));
          }
        });
      });
  if constexpr (kScaling == Scaling::kSuperblocks) {
    OCTAVO_FORGET(rows);
    Words minimums[kRows][kVectors];
    sum_minimums(block, output, rows, first, minimums);
    totals.set_each([&](int row, int v) {
      const size_t at = output + v * kLanes;
      const Floats product =
          finish_superblock(sums.get(row, v), block.of_scales(at), minimums[row][v], block.of_minimums(at));
      return multiply_add(product, splat(rows[row].scales[first]), totals.get(row, v));
    });
  } else {
    totals.set_each([&](int row, int v) {
      return multiply_add(sums.get(row, v), block.of_scales(output + v * kLanes), totals.get(row, v));
    });
  }
}

template <typename Codes, int kRows, Scaling kScaling, int kFetches, bool kReadsPlanes>
OCTAVO_INLINE void add_groups(const IntegerSlice& slice, size_t output, const RoundedSlice* rows, Prefetch& ahead,
                              TileSums<kRows, false>& totals) {
  constexpr int kVectors = vectors_of(kRows);
  if (!kReadsPlanes && slice.offset_count > 0) {
    TileSums<kRows, true> sums{};
    sums.set_each([&](int row, int v) { return totals.get(row, v); });
    OCTAVO_KEEP_LOOP for (int group = 0; group < slice.offset_count; ++group) {
      const float* offsets = slice.offsets + group * kPanelWidth + output;
      sums.set_each([&](int row, int v) {
        return multiply_add(load(offsets + v * kLanes), splat(rows[row].group_sums[group]), sums.get(row, v));
      });
    }
    totals.set_each([&](int row, int v) { return sums.get(row, v); });
  }
  TileSums<kRows> sums{totals.table, {}};
  if constexpr (kRows <= kResidentRows) sums.set_each([&](int row, int v) { return totals.get(row, v); });
  const size_t group_bits = slice.layout->group_bits;
  const uint8_t* plane = slice.panel + (size_t(slice.first_unit) * kPanelWidth + output) * 2;
  sum_units<Codes, kRows, kScaling, kFetches>(
      slice, output, rows, 0, slice.units, ahead, [&](size_t unit, int part, const auto& dots) OCTAVO_INLINE_LAMBDA {
        const float* scales =
            slice.scales + ((unit * kInputUnit + part * kSmallestGroup) >> group_bits) * kPanelWidth + output;
        Floats factors[kVectors];
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) {
          factors[v] =
              kReadsPlanes ? load_float16(plane + (unit * kPanelWidth + v * kLanes) * 2) : load(scales + v * kLanes);
        }
        sums.set_each([&](int row, int v) {
          return multiply_add(Dot<Codes::kBits>::end(dots[row][v]) * factors[v], splat(rows[row].scales[unit]),
                              sums.get(row, v));
        });
      });
  if constexpr (kRows <= kResidentRows) totals.set_each([&](int row, int v) { return sums.get(row, v); });
}

// Adds to `table`, which is [row][kPanelWidth]. With kReadsPlanes, it needs none of the slice's decoded numbers.
template <typename Codes, int kRows, Scaling kScaling, int kFetches, bool kReadsPlanes>
OCTAVO_NOINLINE void integer_tile(const IntegerSlice& slice, size_t output, const RoundedSlice* rows, Prefetch& ahead,
                                  float* table) {
  Prefetch later = ahead;
  TileSums<kRows, false> totals{table, {}};
  if constexpr (has_superblocks(kScaling)) {
    OCTAVO_KEEP_LOOP for (size_t unit = 0; unit < size_t(slice.units); unit += kSuperblockUnits) {
      if constexpr (kReadsPlanes) {
        const StoredSuperblock<kScaling> block(*slice.layout, slice.panel,
                                               (slice.first_unit + unit) / kSuperblockUnits);
        add_superblock<Codes, kRows, kScaling, kFetches>(slice, block, output, rows, unit, later, totals);
      } else {
        const Superblock& block = slice.superblocks[unit / kSuperblockUnits];
        add_superblock<Codes, kRows, kScaling, kFetches>(slice, block, output, rows, unit, later, totals);
      }
    }
  } else {
    add_groups<Codes, kRows, kScaling, kFetches, kReadsPlanes>(slice, output, rows, later, totals);
  }
  ahead = later;
}

using IntegerTile = void (*)(const IntegerSlice&, size_t, const RoundedSlice*, Prefetch&, float*);

// For `kFewestTiles` or more, which together fetch every line of a unit's codes and of its share of the planes.
template <int kStoredBytes, int kFewestTiles>
constexpr int fetches_of(int rows) {
  return int(divide_up(kStoredBytes + kWordBytes, 64 * passes_of(rows) * kFewestTiles));
}

template <typename Codes, Scaling kScaling, int kStoredBytes, int kFewestTiles, bool kReadsPlanes>
IntegerTile choose_tile(int rows) {
  constexpr int kFewestRows = ((kFewestTiles - 1) * kTileRows<Codes> + 1) / kFewestTiles;
  IntegerTile tile = nullptr;
  with_constant<kTileRows<Codes>>(rows, [&](auto count) {
    constexpr int kRows = larger(kFewestRows, decltype(count)::value);
    tile = integer_tile<Codes, kRows, kScaling, fetches_of<kStoredBytes, kFewestTiles>(kRows), kReadsPlanes>;
  });
  return tile;
}

}  // namespace octavo::OCTAVO_ISA
