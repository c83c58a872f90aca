// How the integer encodings are read, and around which zero point they are multiplied.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

constexpr int kQuartets = kInputUnit / 4;
constexpr int kSliceUnits = kSliceInputs / kInputUnit;
constexpr int kSuperblockUnits = kSuperblock / kInputUnit;
constexpr int kSliceGroups = kSliceInputs / kSmallestGroup;

// Widths that one `Dot` multiplies alike share their kernels.
template <int kBits>
constexpr int kDotBits = Dot<kBits>::kHasShortSums ? larger(kBits, 5)
                         : Dot<8>::kOrigin == 0    ? 8
                                                   : larger(kBits, 7);

// Each reads one quartet of a unit's codes for kLanes outputs, a byte for each code.
template <int kWidth>
struct ByteCodes {
  static constexpr int kBits = kWidth, kUnitBytes = 8 * kWordBytes;

  static OCTAVO_INLINE Words read(const uint8_t* unit, int quartet, const uint8_t* /*table*/) {
    return load_words(unit + quartet * kWordBytes);
  }
};
template <int kWidth>
struct PackedCodes {
  static constexpr int kBits = kWidth, kUnitBytes = kWidth * kWordBytes;

  static OCTAVO_INLINE Words read(const uint8_t* unit, int quartet, const uint8_t* /*table*/) {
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
  static constexpr int kBits = kEntryBits, kUnitBytes = PackedCodes<4>::kUnitBytes;

  static OCTAVO_INLINE Words read(const uint8_t* unit, int quartet, const uint8_t* table) {
    return look_up(table, PackedCodes<4>::read(unit, quartet, table));
  }
};

template <typename Body>
OCTAVO_INLINE void with_integer_codes(Encoding encoding, const Body& body) {
  if (encoding == Encoding::kInt4) return body(PackedCodes<4>{});
  if (encoding == Encoding::kInt5) return body(PackedCodes<5>{});
  if (encoding == Encoding::kInt6) return body(PackedCodes<6>{});
  if (encoding == Encoding::kInt8) return body(ByteCodes<8>{});
  if (encoding == Encoding::kTinyTable4) return body(TableCodes<kDotBits<5>>{});
  if (encoding == Encoding::kSmallTable4) return body(TableCodes<kDotBits<7>>{});
  body(TableCodes<8>{});
}

// Short sums hold only codes that lie near their zero point. For others the middle takes its place, and the difference
// is an offset.
template <int kBits>
OCTAVO_INLINE int centre_of(const PanelLayout& layout) {
  const bool is_near = kBits == 4 && layout.zero_point <= 16;
  return Dot<kBits>::kHasShortSums && !is_near ? 1 << (kBits - 1) : layout.zero_point;
}

// How far integer sums run before they are scaled, and whether a part of the scale waits for a whole superblock.
enum class Scaling { kHalves, kUnits, kSuperblocks, kSuperblocksOfHalves };
template <Scaling kValue>
struct ScalingOf {
  static constexpr Scaling value = kValue;
};
constexpr int parts_of(Scaling scaling) {
  return scaling == Scaling::kUnits || scaling == Scaling::kSuperblocks ? 1 : 2;
}
constexpr bool has_superblocks(Scaling scaling) { return scaling >= Scaling::kSuperblocks; }

template <typename Codes, typename Body>
OCTAVO_INLINE void with_scaling(const PanelLayout& layout, const Body& body) {
  if constexpr (Codes::kBits == 4) {
    if (layout.has_superblocks) return body(ScalingOf<Scaling::kSuperblocks>{});
  }
  if constexpr (Codes::kBits == 6) {
    if (layout.has_superblocks_of_halves) return body(ScalingOf<Scaling::kSuperblocksOfHalves>{});
  }
  if constexpr (!Dot<Codes::kBits>::kHasShortSums || Codes::kBits != 6) {
    if (1 << layout.group_bits >= kInputUnit) return body(ScalingOf<Scaling::kUnits>{});
  }
  body(ScalingOf<Scaling::kHalves>{});
}

}  // namespace octavo::OCTAVO_ISA
