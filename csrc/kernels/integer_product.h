// Products of a panel of integer codes with activations that are rounded to int8.
#pragma once

#include <type_traits>

#include "kernels/expansion.h"
#include "kernels/groups.h"
#include "kernels/integer_tile.h"

namespace octavo::OCTAVO_ISA {

template <typename Codes, typename Unpacked>
OCTAVO_NOINLINE void unpack_codes(const IntegerSlice& slice, uint8_t* bytes) {
  OCTAVO_FORGET_MEMORY;
  const uint8_t *codes = slice.codes, *table = slice.layout->table;
  for (int units = slice.units; units > 0; --units, codes += Codes::kUnitBytes, bytes += Unpacked::kUnitBytes) {
    OCTAVO_UNROLL for (int lane = 0; lane < kWordBytes; lane += sizeof(Words)) {
      Words quartets[kQuartets];
      OCTAVO_UNROLL for (int q = 0; q < kQuartets; ++q) quartets[q] = Codes::read(codes + lane, q, table);
      store_unit(Unpacked{}, quartets, bytes + lane);
    }
  }
}

// `nibbles` has room for a slice of them.
OCTAVO_INLINE void open_codes(const PanelLayout& layout, const uint8_t* panel, int first, uint8_t* nibbles,
                              IntegerSlice& slice) {
  slice.codes = panel + layout.codes_start + size_t(first / kInputUnit) * layout.unit_bytes * kPanelWidth;
  slice.layout = &layout;
  slice.panel = panel;
  slice.first_unit = first / kInputUnit;
  slice.units = smaller(kSliceInputs, layout.inputs - first) / kInputUnit;
  if (!layout.is_expanded) return;
  expand_codes(layout, slice.codes, slice.units, nibbles);
  slice.codes = nibbles;
}

// For codes that count from `centre`.
inline void open_groups(int centre, IntegerSlice& slice) {
  const PanelLayout& layout = *slice.layout;
  const GroupRange groups = groups_of(layout, slice.panel, slice.first_unit * kInputUnit, slice.units * kInputUnit);
  decode_groups(layout, groups, slice.scales, slice.offsets);
  slice.offset_count = layout.has_offsets || centre != layout.zero_point ? groups.end - groups.first : 0;
  if (centre == layout.zero_point) return;
  const Floats shift = splat(float(centre - layout.zero_point));
  for (int at = 0; at < slice.offset_count * kPanelWidth; at += kLanes) {
    const Floats offsets = layout.has_offsets ? load(slice.offsets + at) : splat(0);
    store(slice.offsets + at, multiply_add(shift, load(slice.scales + at), offsets));
  }
}

template <Scaling kScaling>
void open_superblocks(int /*centre*/, IntegerSlice& slice) {
  for (int i = 0; i < slice.units / kSuperblockUnits; ++i) {
    slice.superblocks[i].decode(
        StoredSuperblock<kScaling>(*slice.layout, slice.panel, slice.first_unit / kSuperblockUnits + i));
  }
}

// How a task's rows are multiplied. The first `taller` tiles have a row more than the others.
struct IntegerPlan {
  int tiles, rows, taller;
  IntegerTile run[2];
  // Either may be null.
  void (*open)(int centre, IntegerSlice& slice);
  void (*unpack)(const IntegerSlice& slice, uint8_t* bytes);
  int fetches_per_unit, centre;
};

template <typename Codes, Scaling kScaling, int kFewestTiles, int kStoredBytes, bool kReadsPlanes = false>
void plan_rows(IntegerPlan& plan) {
  if constexpr (!kReadsPlanes && has_superblocks(kScaling)) plan.open = open_superblocks<kScaling>;
  if constexpr (!kReadsPlanes && !has_superblocks(kScaling)) plan.open = open_groups;
  for (int extra = 0; extra <= (plan.taller > 0); ++extra) {
    plan.run[extra] = choose_tile<Codes, kScaling, kStoredBytes, kFewestTiles, kReadsPlanes>(plan.rows + extra);
  }
  plan.fetches_per_unit = plan.tiles * passes_of(plan.rows) * fetches_of<kStoredBytes, kFewestTiles>(plan.rows);
}

template <typename Codes, typename Unpacked, Scaling kScaling, int kFewestTiles>
void plan_unpacked(IntegerPlan& plan) {
  plan_rows<Unpacked, kScaling, kFewestTiles, Unpacked::kBits * kWordBytes>(plan);
  if constexpr (!std::is_same_v<Codes, Unpacked>) plan.unpack = unpack_codes<Codes, Unpacked>;
}

// A lone tile waits for memory, and nothing is fetched while a slice is opened. So it reads the usual planes itself.
template <typename Codes, Scaling kScaling>
void plan_lone_tile(const PanelLayout& layout, IntegerPlan& plan) {
  plan_rows<Codes, kScaling, 1, Codes::kUnitBytes, has_superblocks(kScaling)>(plan);
  if constexpr (kScaling == Scaling::kUnits) {
    if (plan.rows > 1 || !layout.has_plain_scales || plan.centre != layout.zero_point) return;
    plan.run[0] = integer_tile<Codes, 1, kScaling, fetches_of<Codes::kUnitBytes, 1>(1), true>;
    plan.open = nullptr;
  }
}

// One tile reads the codes as they are stored. For several, they are unpacked once. On a core with spare pipes, a tile
// hides the unpacking behind its products, so that pays only for more tiles.
template <typename Codes, Scaling kScaling, bool kHasSparePipes>
void plan_codes(const PanelLayout& layout, IntegerPlan& plan) {
  using Unpacked = UnpackedCodes<kDotBits<Codes::kBits>>;
  constexpr int kSeveral = 4, kMany = 8;
  if (plan.tiles == 1) return plan_lone_tile<Codes, kScaling>(layout, plan);
  if constexpr (kHasSparePipes) {
    if (plan.tiles < kSeveral) return plan_rows<Codes, kScaling, 2, Codes::kUnitBytes>(plan);
    if constexpr (Codes::kBits == 4 && kScaling != Scaling::kHalves) {
      return plan_unpacked<Codes, WinogradCodes, kScaling, kSeveral>(plan);
    }
  }
  if (plan.tiles < kMany) return plan_unpacked<Codes, Unpacked, kScaling, 2>(plan);
  plan_unpacked<Codes, Unpacked, kScaling, kMany>(plan);
}

template <bool kHasSparePipes>
IntegerPlan plan_tiles(const PanelTask& task) {
  IntegerPlan plan{};
  with_integer_codes(task.layout.encoding, [&](auto codes) {
    using Codes = decltype(codes);
    plan.tiles = (task.rows + kTileRows<Codes> - 1) / kTileRows<Codes>;
    plan.rows = task.rows / plan.tiles;
    plan.taller = task.rows % plan.tiles;
    plan.centre = centre_of<Codes::kBits>(task.layout);
    with_scaling<Codes>(task.layout, [&](auto scaling) {
      plan_codes<Codes, decltype(scaling)::value, kHasSparePipes>(task.layout, plan);
    });
  });
  return plan;
}

template <bool kHasSparePipes>
void prepare_integers(const PanelLayout& layout, const float* input, int width, uint8_t* bytes) {
  RoundedSlice& slice = *reinterpret_cast<RoundedSlice*>(bytes);
  Floats codes[kSliceUnits * kUnitVectors];
  round_slice(layout, input, width, slice, codes);
#ifdef OCTAVO_HAS_WINOGRAD
  if (kHasSparePipes && layout.encoding == Encoding::kInt4 && 1 << layout.group_bits >= kInputUnit) {
    write_winograd_starts(codes, slice);
  }
#endif
}

template <bool kHasSparePipes>
void multiply_integers(const PanelTask& task) {
  const PanelLayout& layout = task.layout;
  const IntegerPlan plan = plan_tiles<kHasSparePipes>(task);
  const int passes = plan.unpack || layout.is_expanded ? kSliceUnits : plan.tiles * passes_of(plan.rows);
  const PanelPrefetch prefetches(task, kSliceInputs, passes, plan.fetches_per_unit);
  IntegerSlice slice;
  alignas(64) uint8_t nibbles[kSliceUnits * PackedCodes<4>::kUnitBytes],
      bytes[kSliceUnits * (kQuartets + 1) * kWordBytes];
  memset(task.sums, 0, task.rows * kPanelWidth * sizeof(float));
  for (int first = 0; first < layout.inputs; first += kSliceInputs) {
    open_codes(layout, task.panel, first, nibbles, slice);
    if (plan.open) plan.open(plan.centre, slice);
    if (plan.unpack) {
      plan.unpack(slice, bytes);
      slice.codes = bytes;
    }
    Prefetch ahead = prefetches.from(first);
    const auto* inputs = reinterpret_cast<const RoundedSlice*>(task.inputs + first / kSliceInputs * task.slice_stride);
    for (int tile = 0, row = 0; tile < plan.tiles; row += plan.rows + (tile < plan.taller), ++tile) {
      for (int output = 0; output < kPanelWidth; output += vectors_of(plan.rows) * kLanes) {
        plan.run[tile < plan.taller](slice, output, inputs + row, ahead, task.sums + row * kPanelWidth + output);
      }
    }
  }
}

inline void unpack_integers(const PanelLayout& layout, const uint8_t* panel, int lane, int width, float* output) {
  IntegerSlice slice;
  alignas(64) uint8_t nibbles[kSliceUnits * PackedCodes<4>::kUnitBytes], bytes[kSliceUnits * ByteCodes<8>::kUnitBytes];
  for (int first = 0; first < width; first += kSliceInputs) {
    open_codes(layout, panel, first, nibbles, slice);
    open_groups(layout.zero_point, slice);
    with_integer_codes(layout.encoding, [&](auto codes) { unpack_codes<decltype(codes), ByteCodes<8>>(slice, bytes); });
    for (int i = 0; i < smaller(kSliceInputs, width - first); ++i) {
      const int group = (i >> layout.group_bits) * kPanelWidth + lane;
      const float scaled =
          float(bytes[i / 4 * kWordBytes + lane * 4 + i % 4] - layout.zero_point) * slice.scales[group];
      output[first + i] = layout.has_offsets ? scaled + slice.offsets[group] : scaled;
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
