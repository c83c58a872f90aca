// Expands a slice's codes of under 4 bits to nibbles, so that the integer kernels need to know only those.
// weights/codes.py and weights/codebooks.py describe a unit. Here its words, and then its odd bytes, are interleaved.
#pragma once

#include "kernels/math.h"

namespace octavo::OCTAVO_ISA {

// Calls read(unit, first output, word) for each of a unit's four words of nibbles.
template <typename Read>
OCTAVO_INLINE void expand_units(const PanelLayout& layout, const uint8_t* unit, int units, uint8_t* nibbles,
                                const Read& read) {
  // GCC 12 may rewrite the stores' addresses with a null base, conclude that nothing is written, and drop the call.
  OCTAVO_FORGET_MEMORY;
  constexpr int kUnitsAhead = kSliceInputs / kInputUnit;
  const int unit_bytes = layout.unit_bytes * kPanelWidth;
  for (int left = units; left > 0; --left, unit += unit_bytes, nibbles += 4 * kWordBytes) {
    for (int byte = 0; byte < unit_bytes; byte += 64) prefetch(unit + kUnitsAhead * unit_bytes + byte);
    OCTAVO_KEEP_LOOP for (int output = 0; output < kPanelWidth; output += kLanes) {
      Words words[4];
      OCTAVO_UNROLL for (int word = 0; word < 4; ++word) words[word] = read(unit, output, word);
      uint8_t* target = nibbles + output * 4;
      OCTAVO_UNROLL for (int word = 0; word < 4; ++word) store_words(target + word * kWordBytes, words[word]);
    }
  }
}

OCTAVO_INLINE Words word_of(const uint8_t* unit, int output, int word) {
  return load_words(unit + word * kWordBytes + output * 4);
}

// Moves one bit of each nibble to another place in it, and clears the others.
OCTAVO_INLINE Words move_bit(Words words, int from, int to) {
  return (from < to ? words << (to - from) : words >> (from - to)) & splat_word(0x11111111u << to);
}

template <int kBits>
OCTAVO_NOINLINE void expand_integers(const PanelLayout& layout, const uint8_t* stored, int units, uint8_t* nibbles) {
  expand_units(layout, stored, units, nibbles, [](const uint8_t* unit, int output, int word) {
    if constexpr (kBits == 1) return move_bit(word_of(unit, output, 0), word, 0);
    const Words low = (word_of(unit, output, word / 2) >> word % 2 * 2) & splat_word(0x33333333);
    return kBits == 2 ? low : low | move_bit(word_of(unit, output, 2), word, 2);
  });
}

// Entries of eight codes: each is a word of nibbles.
template <bool kHasSigns, int kHighBytes>
OCTAVO_NOINLINE void expand_octets(const PanelLayout& layout, const uint8_t* stored, int units, uint8_t* nibbles) {
  const uint32_t* entries = layout.codebook;
  expand_units(layout, stored, units, nibbles, [=](const uint8_t* unit, int output, int word) {
    Words indices = (word_of(unit, output, 0) >> 8 * word) & splat_word(0xff);
    if constexpr (kHighBytes > 0) {
      constexpr int kField = 2 * kHighBytes;
      const Words high = widen_bytes(unit + (1 + kHasSigns) * kWordBytes + word * kField / 8 * kPanelWidth + output);
      indices = indices | ((high << (8 - word * kField % 8)) & splat_word(((1 << kField) - 1) << 8));
    }
    Words codes = gather(entries, indices);
    if constexpr (kHasSigns) codes = codes | move_bit(word_of(unit, output, 1), word, 3);
    return codes;
  });
}

// Entries of four codes, with signs. Each is 16 bits, with its codes in the nibbles 0, 2, 1 and 3.
template <int kHighBytes>
OCTAVO_NOINLINE void expand_quartets(const PanelLayout& layout, const uint8_t* stored, int units, uint8_t* nibbles) {
  const HalfTable entries(layout.codebook);
  expand_units(layout, stored, units, nibbles, [&](const uint8_t* unit, int output, int word) {
    const Words low = word_of(unit, output, word / 2);
    Words indices =
        ((word % 2 ? low >> 16 : low) & splat_word(0xff)) | ((word % 2 ? low >> 8 : low << 8) & splat_word(0xff0000));
    if constexpr (kHighBytes > 0) {
      const Words high = widen_bytes(unit + 3 * kWordBytes + output);
      indices = indices | (((high | high << 15) << (8 - 2 * word)) & splat_word(0x01000100));
    }
    const Words pair = entries.look_up(indices);
    // The first entry goes to the low nibbles, and the second to the high ones.
    return (pair & splat_word(0xf0f00f0f)) | (pair << 12 & splat_word(0x0f0f0000)) | (pair >> 12 & splat_word(0xf0f0)) |
           move_bit(word_of(unit, output, 2), word, 3);
  });
}

inline void expand_codes(const PanelLayout& layout, const uint8_t* stored, int units, uint8_t* nibbles) {
  const int bytes = layout.unit_bytes;
  if (!layout.codebook) {
    return with_constant<3>(bytes / 4,
                            [&](auto bits) { expand_integers<decltype(bits)::value>(layout, stored, units, nibbles); });
  }
  if (bytes == 6) return expand_octets<false, 2>(layout, stored, units, nibbles);
  if (bytes == 8) return expand_octets<true, 0>(layout, stored, units, nibbles);
  if (bytes == 9) return expand_octets<true, 1>(layout, stored, units, nibbles);
  if (bytes == 12) return expand_quartets<0>(layout, stored, units, nibbles);
  expand_quartets<1>(layout, stored, units, nibbles);
}

}  // namespace octavo::OCTAVO_ISA
