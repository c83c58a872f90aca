// Turns a panel's planes into one float scale, and perhaps an offset, for each output and group.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Calls visit(group, read) for each group in order, where read(output) gives a vector of its numbers.
template <int kBytes, Floats (*kLoad)(const void*), typename Visit>
OCTAVO_INLINE void visit_typed_plane(const Plane& plane, const uint8_t* panel, int group_count, const Visit& visit) {
  const uint8_t* source = panel + plane.start;
  const int columns = plane.columns, groups_per_column = plane.groups_per_column;
  for (int column = 0, group = 0; column < columns; ++column, source += kPanelWidth * kBytes) {
    for (int byte = 0; byte < kPanelWidth * kBytes; byte += 64) prefetch(source + kPrefetchBytes + byte);
    // The last column also covers the padding.
    for (const int end = column + 1 == columns ? group_count : group + groups_per_column; group < end; ++group) {
      visit(group, [=](int output) { return kLoad(source + output * kBytes); });
    }
  }
}

template <typename Visit>
OCTAVO_INLINE void visit_nibbles(const Plane& plane, const uint8_t* panel, int group_count, const Visit& visit) {
  const int columns = plane.columns, groups_per_column = plane.groups_per_column;
  const uint8_t* const words = panel + plane.start;
  for (int column = 0, group = 0; column < columns; ++column) {
    const uint8_t* source = words + column / 8 * kWordBytes;
    for (const int end = column + 1 == columns ? group_count : group + groups_per_column; group < end; ++group) {
      visit(group, [=](int output) {
        // In the mantissa of 2^23.
        const Words nibbles = (load_words(source + output * 4) >> column % 8 * 4) & splat_word(15);
        return as_floats(nibbles | splat_word(0x4b000000)) - splat(0x1p23f);
      });
    }
  }
}

OCTAVO_INLINE Floats load_float32(const void* source) { return load(static_cast<const float*>(source)); }
OCTAVO_INLINE Floats load_true_e4m3(const void* source) { return load_e4m3(source) * splat(kE4m3Factor); }
// The lowest code, 2^-127, gives zero.
OCTAVO_INLINE Floats load_e8m0(const void* source) { return as_floats(widen_bytes(source) << 23); }

template <typename Visit>
OCTAVO_INLINE void visit_plane(const Plane& plane, const uint8_t* panel, int group_count, const Visit& visit) {
  switch (plane.type) {
    case ScalarType::kFloat32:
      return visit_typed_plane<4, load_float32>(plane, panel, group_count, visit);
    case ScalarType::kFloat16:
      return visit_typed_plane<2, load_float16>(plane, panel, group_count, visit);
    case ScalarType::kBfloat16:
      return visit_typed_plane<2, load_bfloat16>(plane, panel, group_count, visit);
    case ScalarType::kInt8:
      return visit_typed_plane<1, load_int8>(plane, panel, group_count, visit);
    case ScalarType::kUint8:
      return visit_typed_plane<1, load_uint8>(plane, panel, group_count, visit);
    case ScalarType::kE4m3:
      return visit_typed_plane<1, load_true_e4m3>(plane, panel, group_count, visit);
    case ScalarType::kE8m0:
      return visit_typed_plane<1, load_e8m0>(plane, panel, group_count, visit);
    case ScalarType::kUint4:
      return visit_nibbles(plane, panel, group_count, visit);
  }
}

// Stores make(output) over one group of a [group][output] table.
template <typename Make>
OCTAVO_INLINE void store_group(float* table, int group, const Make& make) {
  OCTAVO_UNROLL for (int output = 0; output < kPanelWidth; output += kLanes) {
    store(table + group * kPanelWidth + output, make(output));
  }
}

// The groups of a table, in runs. The last run takes the rest.
struct Runs {
  int count, length, group_count;

  OCTAVO_INLINE int last_group(int run) const { return run + 1 == count ? group_count - 1 : (run + 1) * length - 1; }
};

// Writes a plane, times `factor`, to the last group of each run.
OCTAVO_NOINLINE inline void place_plane(const Plane& plane, const uint8_t* panel, float factor, Runs runs,
                                        float* table) {
  visit_plane(plane, panel, runs.count, [=](int run, const auto& read) {
    store_group(table, runs.last_group(run), [&](int output) { return read(output) * splat(factor); });
  });
}

// Writes a plane, times `factor`, and times what the last group of its run holds.
OCTAVO_NOINLINE inline void multiply_plane(const Plane& plane, const uint8_t* panel, float factor, Runs runs,
                                           float* table) {
  int run = 0, last = runs.last_group(0);
  visit_plane(plane, panel, runs.group_count, [&](int group, const auto& read) {
    if (group > last) last = runs.last_group(++run);
    const float* other = table + last * kPanelWidth;
    store_group(table, group, [&](int output) { return read(output) * splat(factor) * load(other + output); });
  });
}

inline void decode_groups(const PanelLayout& layout, const uint8_t* panel, float* scales, float* offsets) {
  const int count = layout.group_count;
  const Runs each{count, 1, count};
  for (int index = 0; index < layout.plane_count; ++index) {
    const Plane& plane = layout.planes[index];
    const Role previous = layout.planes[larger(0, index - 1)].role;
    const float factor = index == 0 ? layout.scale_factor : 1;
    float* target = plane.role == Role::kScale ? scales : offsets;
    if (plane.role == Role::kZeroPoint) {
      // The codes are multiplied around one zero point. Each group's distance from it is an offset.
      const Floats common = splat(float(layout.zero_point));
      const bool adds = previous == Role::kOffset;
      visit_plane(plane, panel, count, [=](int group, const auto& read) {
        store_group(target, group, [&](int output) {
          const int i = group * kPanelWidth + output;
          return multiply_add(common - read(output), load(scales + i), adds ? load(target + i) : splat(0));
        });
      });
    } else if (index > 0 && previous == plane.role) {
      multiply_plane(plane, panel, 1, each, target);
    } else if (index + 1 < layout.plane_count && layout.planes[index + 1].role == plane.role) {
      // The second level has few columns. Each is widened once, so that two levels take one pass over the table.
      Plane outer = layout.planes[++index];
      const Runs runs{outer.columns, outer.groups_per_column, count};
      outer.groups_per_column = 1;
      place_plane(outer, panel, 1, runs, target);
      multiply_plane(plane, panel, factor, runs, target);
    } else {
      place_plane(plane, panel, factor, each, target);
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
