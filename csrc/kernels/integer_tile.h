// Multiplies one slice of a panel's codes by a few rows, for some vectors of outputs.
#pragma once

#include "kernels/superblocks.h"
#include "kernels/winograd.h"

namespace octavo::OCTAVO_ISA {

// A tile has a few vectors of integer sums for each row. One of up to kResidentRows holds its float sums in registers
// too.
constexpr int kIntegerRows = 6;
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
  const uint8_t *codes, *table;
  int units, group_bits;
  int offset_count;  // of groups, or 0
};

// A tile's float sums, in registers or else in a table of [row][kPanelWidth].
template <int kRows, bool kIsResident = (kRows <= kResidentRows)>
struct TileSums {
  static constexpr int kVectors = vectors_of(kRows);
  float* table;
  Floats held[kRows][kVectors];

  OCTAVO_INLINE Floats get(int row, int v) const {
    return kIsResident ? held[row][v] : load(table + row * kPanelWidth + v * kLanes);
  }
  OCTAVO_INLINE void set(int row, int v, Floats sums) {
    if constexpr (kIsResident) held[row][v] = sums;
    if constexpr (!kIsResident) store(table + row * kPanelWidth + v * kLanes, sums);
  }
  template <typename Make>
  OCTAVO_INLINE void set_each(const Make& make) {
    OCTAVO_UNROLL for (int row = 0; row < kRows; ++row) {
      OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) set(row, v, make(row, v));
    }
  }
};

// Each unit has kFetches prefetches.
template <typename Codes, int kRows, Scaling kScaling, int kFetches>
OCTAVO_INLINE void add_units(const IntegerSlice& slice, int output, const RoundedSlice* rows, size_t first, size_t end,
                             Prefetch& ahead, TileSums<kRows>& sums) {
  constexpr int kParts = parts_of(kScaling), kVectors = vectors_of(kRows);
  const uint8_t *codes = slice.codes + first * Codes::kUnitBytes + output * 4, *table = slice.table;
  const size_t group_bits = slice.group_bits;
  OCTAVO_KEEP_LOOP for (size_t unit = first; unit < end; ++unit, codes += Codes::kUnitBytes) {
    OCTAVO_UNROLL for (int part = 0; part < kParts; ++part) {
      OCTAVO_FORGET_MEMORY;
      Words dots[kRows][kVectors];
      sum_part<kScaling, kFetches>(Codes{}, codes, table, rows, unit, part, ahead, dots);
      if constexpr (kScaling == Scaling::kSuperblocks) {
        const float* scales = slice.superblocks[first / kSuperblockUnits].scales[unit - first] + output;
        sums.set_each(
            [&](int row, int v) { return add_scaled_unit(sums.get(row, v), dots[row][v], load(scales + v * kLanes)); });
      } else {
        const float* scales =
            slice.scales + ((unit * kInputUnit + part * kSmallestGroup) >> group_bits) * kPanelWidth + output;
        Floats factors[kVectors];
        OCTAVO_UNROLL for (int v = 0; v < kVectors; ++v) factors[v] = load(scales + v * kLanes);
        sums.set_each([&](int row, int v) {
          return multiply_add(Dot<Codes::kBits>::end(dots[row][v]) * factors[v], splat(rows[row].scales[unit]),
                              sums.get(row, v));
        });
      }
    }
  }
}

// Adds to `table`, which is [row][kPanelWidth].
template <typename Codes, int kRows, Scaling kScaling, int kFetches>
OCTAVO_NOINLINE void integer_tile(const IntegerSlice& slice, int output, const RoundedSlice* rows, Prefetch& ahead,
                                  float* table) {
  Prefetch later = ahead;
  TileSums<kRows, false> totals{table, {}};
  if constexpr (kScaling == Scaling::kSuperblocks) {
    TileSums<kRows> sums{slice.superblock_sums, {}};
    OCTAVO_KEEP_LOOP for (int unit = 0; unit < slice.units; unit += kSuperblockUnits) {
      sums.set_each([](int, int) { return splat(0); });
      add_units<Codes, kRows, kScaling, kFetches>(slice, output, rows, unit, unit + kSuperblockUnits, later, sums);
      const Superblock& block = slice.superblocks[unit / kSuperblockUnits];
      Words minimums[kRows][vectors_of(kRows)];
      sum_minimums(block, output, rows, unit, minimums);
      totals.set_each([&](int row, int v) {
        const Floats product = finish_superblock(block, output + v * kLanes, sums.get(row, v), minimums[row][v]);
        return multiply_add(product, splat(rows[row].scales[unit]), totals.get(row, v));
      });
    }
  } else {
    if (slice.offset_count > 0) {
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
    TileSums<kRows> sums{table, {}};
    if constexpr (kRows <= kResidentRows) sums.set_each([&](int row, int v) { return totals.get(row, v); });
    add_units<Codes, kRows, kScaling, kFetches>(slice, output, rows, 0, slice.units, later, sums);
    if constexpr (kRows <= kResidentRows) totals.set_each([&](int row, int v) { return sums.get(row, v); });
  }
  ahead = later;
}

using IntegerTile = void (*)(const IntegerSlice&, int, const RoundedSlice*, Prefetch&, float*);

// For `kFewestTiles` or more, which together fetch every line of a unit's codes and of its share of the planes.
template <int kStoredBytes, int kFewestTiles>
constexpr int fetches_of(int rows) {
  return int(divide_up(kStoredBytes + kWordBytes, 64 * passes_of(rows) * kFewestTiles));
}

template <typename Codes, Scaling kScaling, int kStoredBytes, int kFewestTiles>
IntegerTile choose_tile(int rows) {
  constexpr int kFewestRows = ((kFewestTiles - 1) * kIntegerRows + 1) / kFewestTiles;
  IntegerTile tile = nullptr;
  with_constant<kIntegerRows>(rows, [&](auto count) {
    constexpr int kRows = larger(kFewestRows, decltype(count)::value);
    tile = integer_tile<Codes, kRows, kScaling, fetches_of<kStoredBytes, kFewestTiles>(kRows)>;
  });
  return tile;
}

}  // namespace octavo::OCTAVO_ISA
