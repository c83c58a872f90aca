// Turns a slice of a panel's planes into one float scale, and perhaps an offset, for each output and group.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Each reads the numbers of kLanes outputs from one column of a plane.
template <int kBytes, Floats (*kLoad)(const void*)>
struct PlainColumns {
  static OCTAVO_INLINE Floats read(const uint8_t* plane, int column, int output) {
    return kLoad(plane + (size_t(column) * kPanelWidth + output) * kBytes);
  }
};
struct NibbleColumns {
  static OCTAVO_INLINE Floats read(const uint8_t* plane, int column, int output) {
    return to_floats((load_words(plane + column / 8 * kWordBytes + output * 4) >> column % 8 * 4) & splat_word(15));
  }
};

OCTAVO_INLINE Floats load_float32(const void* source) { return load(static_cast<const float*>(source)); }
OCTAVO_INLINE Floats load_true_e4m3(const void* source) { return load_e4m3(source) * splat(kE4m3Factor); }
// The lowest code, 2^-127, gives zero.
OCTAVO_INLINE Floats load_e8m0(const void* source) { return as_floats(widen_bytes(source) << 23); }

template <typename Body>
OCTAVO_INLINE void with_columns(ScalarType type, const Body& body) {
  switch (type) {
    case ScalarType::kFloat32:
      return body(PlainColumns<4, load_float32>{});
    case ScalarType::kFloat16:
      return body(PlainColumns<2, load_float16>{});
    case ScalarType::kBfloat16:
      return body(PlainColumns<2, load_bfloat16>{});
    case ScalarType::kInt8:
      return body(PlainColumns<1, load_int8>{});
    case ScalarType::kUint8:
      return body(PlainColumns<1, load_uint8>{});
    case ScalarType::kE4m3:
      return body(PlainColumns<1, load_true_e4m3>{});
    case ScalarType::kE8m0:
      return body(PlainColumns<1, load_e8m0>{});
    case ScalarType::kUint4:
      return body(NibbleColumns{});
  }
}

// The groups [first, end) of one panel. A table for them is [group - first][output].
struct GroupRange {
  const uint8_t* panel;
  int first, end;
};

OCTAVO_INLINE GroupRange groups_of(const PanelLayout& layout, const uint8_t* panel, int first_input, int inputs) {
  return {panel, first_input >> layout.group_bits, ((first_input + inputs - 1) >> layout.group_bits) + 1};
}

// Calls visit(place in the table, output, numbers) for each vector of a plane's part of a table.
template <typename Visit>
OCTAVO_INLINE void visit_plane(const Plane& plane, GroupRange range, const Visit& visit) {
  const uint8_t* source = range.panel + plane.start;
  const int run = plane.groups_per_column, last = plane.columns - 1;
  with_columns(plane.type, [&](auto columns) {
    int column = run == 1 ? range.first : range.first / run, left = (column + 1) * run - range.first;
    OCTAVO_KEEP_LOOP for (int at = 0; at < (range.end - range.first) * kPanelWidth; at += kPanelWidth) {
      OCTAVO_UNROLL for (int output = 0; output < kPanelWidth; output += kLanes) {
        // The last column also covers the padding.
        visit(at + output, output, columns.read(source, smaller(column, last), output));
      }
      if (--left == 0) left = run, ++column;
    }
  });
}

// table = factor * the product of the planes [plane, end). The planes after the first usually have few columns. So each
// of those is read once, and the table is written once.
OCTAVO_NOINLINE inline void multiply_planes(const Plane* plane, const Plane* end, float factor, GroupRange range,
                                            float* table) {
  for (GroupRange part = range; part.first < range.end; part.first = part.end) {
    part.end = range.end;
    Floats factors[kPanelVectors];
    OCTAVO_UNROLL for (Floats& vector : factors) vector = splat(factor);
    for (const Plane* level = plane + 1; level < end; ++level) {
      const int column = part.first / level->groups_per_column;
      part.end = smaller(part.end, (column + 1) * level->groups_per_column);
      with_columns(level->type, [&](auto columns) {
        OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          factors[v] =
              factors[v] * columns.read(range.panel + level->start, smaller(column, level->columns - 1), v * kLanes);
        }
      });
    }
    float* target = table + (part.first - range.first) * kPanelWidth;
    visit_plane(*plane, part,
                [&](int at, int output, Floats numbers) { store(target + at, numbers * factors[output / kLanes]); });
  }
}

// The same for the two levels of GGUF's K types, where a step of decoding cannot afford the general case.
template <typename Fine>
OCTAVO_NOINLINE void multiply_two_levels(const Plane* plane, float factor, GroupRange range, float* table) {
  const uint8_t *fine = range.panel + plane[0].start, *coarse = range.panel + plane[1].start;
  const int run = plane[1].groups_per_column;
  for (int group = range.first, column = group / run; group < range.end; ++column) {
    Floats factors[kPanelVectors];
    OCTAVO_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      factors[v] = splat(factor) * PlainColumns<2, load_float16>::read(coarse, column, v * kLanes);
    }
    OCTAVO_KEEP_LOOP for (const int end = group + run; group < end; group += 4, table += 4 * kPanelWidth) {
      OCTAVO_UNROLL for (int at = 0; at < 4 * kPanelWidth; at += kLanes) {
        store(table + at, Fine::read(fine, group, at) * factors[at % kPanelWidth / kLanes]);
      }
    }
  }
}

inline void decode_groups(const PanelLayout& layout, GroupRange range, float* scales, float* offsets) {
  const Plane *plane = layout.planes, *const end = plane + layout.plane_count;
  const auto take = [&](Role role, float factor, float* table) {
    const Plane* first = plane;
    while (plane < end && plane->role == role) ++plane;
    if (plane == first) return false;
    if (!layout.has_k_levels) {
      multiply_planes(first, plane, factor, range, table);
    } else if (first->type == ScalarType::kUint8) {
      multiply_two_levels<PlainColumns<1, load_uint8>>(first, factor, range, table);
    } else {
      multiply_two_levels<PlainColumns<1, load_int8>>(first, factor, range, table);
    }
    return true;
  };
  take(Role::kScale, layout.scale_factor, scales);
  const bool adds = take(Role::kOffset, 1, offsets);
  if (plane == end) return;
  // The codes are multiplied around one zero point. Each group's distance from it is an offset.
  const Floats common = splat(float(layout.zero_point));
  visit_plane(*plane, range, [=](int at, int, Floats own) {
    store(offsets + at, multiply_add(common - own, load(scales + at), adds ? load(offsets + at) : splat(0)));
  });
}

}  // namespace octavo::OCTAVO_ISA
