// Turns a panel's planes into one float scale, and perhaps an offset, for each output and group.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Calls visit(index, numbers) for each vector of a [group][output] table.
template <int kBytes, Floats (*kLoad)(const void*), typename Visit>
OCTAVO_INLINE void visit_typed_plane(const Plane& plane, const uint8_t* panel, int group_count, const Visit& visit) {
  const uint8_t* source = panel + plane.start;
  const int columns = plane.columns, groups_per_column = plane.groups_per_column;
  for (int column = 0, group = 0; column < columns; ++column, source += kPanelWidth * kBytes) {
    for (int byte = 0; byte < kPanelWidth * kBytes; byte += 64) prefetch(source + kPrefetchBytes + byte);
    // The last column also covers the padding.
    for (const int end = column + 1 == columns ? group_count : group + groups_per_column; group < end; ++group) {
      OCTAVO_UNROLL for (int output = 0; output < kPanelWidth; output += kLanes) {
        visit(group * kPanelWidth + output, kLoad(source + output * kBytes));
      }
    }
  }
}

OCTAVO_INLINE Floats load_float32(const void* source) { return load(static_cast<const float*>(source)); }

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
  }
}

inline void decode_groups(const PanelLayout& layout, const uint8_t* panel, float* scales, float* offsets) {
  for (int index = 0; index < layout.plane_count; ++index) {
    const Plane& plane = layout.planes[index];
    const Role previous = layout.planes[larger(0, index - 1)].role;
    float* target = plane.role == Role::kScale ? scales : offsets;
    if (plane.role == Role::kZeroPoint) {
      // The codes are multiplied around one zero point. Each group's distance from it is an offset.
      const Floats common = splat(float(layout.zero_point));
      const bool adds = previous == Role::kOffset;
      visit_plane(plane, panel, layout.group_count, [=](int i, Floats zero_points) {
        store(target + i, multiply_add(common - zero_points, load(scales + i), adds ? load(target + i) : splat(0)));
      });
    } else if (index > 0 && previous == plane.role) {
      visit_plane(plane, panel, layout.group_count,
                  [=](int i, Floats level) { store(target + i, load(target + i) * level); });
    } else {
      const Floats factor = splat(index == 0 ? layout.scale_factor : 1);
      visit_plane(plane, panel, layout.group_count, [=](int i, Floats level) { store(target + i, level * factor); });
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
