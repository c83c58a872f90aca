// Reads eight neighbouring values of a weight, in any of its forms. See weights/forms.py.
//
// KIND, BITS, ZERO_POINT and IS_ALIGNED describe the codes. CODES, TABLE and each level, such as SCALES, name a type.
// A level's group, such as SCALES_GROUP, is a multiple of 16, or 0 where the weight has no such level.
#pragma once

#include "numbers.cuh"

enum Kind { kPlain, kInteger, kTable, kQuartets, kOctets };

#define WEIGHT_PARAMETERS                                                                         \
  const CODES *codes, const TABLE *table, const SCALES *scales, const OUTER_SCALES *outer_scales, \
      const ZERO_POINTS *zero_points, const OFFSETS *offsets, const OUTER_OFFSETS *outer_offsets, int columns
#define WEIGHT_ARGUMENTS codes, table, scales, outer_scales, zero_points, offsets, outer_offsets, columns

class Weight {
 public:
  // The whole block must make it.
  __device__ Weight(WEIGHT_PARAMETERS)
      : codes_(codes),
        table_(table),
        scales_(scales),
        outer_scales_(outer_scales),
        zero_points_(zero_points),
        offsets_(offsets),
        outer_offsets_(outer_offsets),
        columns_(columns),
        units_((columns + 31) / 32) {
    if constexpr (KIND == kTable) {
      __shared__ float entries[16];
      if (threadIdx.x < 16) entries[threadIdx.x] = to_float(table[threadIdx.x]);
      __syncthreads();
      entries_ = entries;
    }
  }

  // `column` is a multiple of 8. Past the row's end, the values are finite.
  __device__ void read(int row, Word column, float (&values)[8]) const {
    if constexpr (KIND == kPlain) {
      read_plain(codes_, row, column, values);
    } else if constexpr (KIND == kInteger) {
      read_integers(row, column, values);
    } else if constexpr (KIND == kTable) {
      const Word word = words(row, 4)[column / 8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = entries_[word >> (i % 4 * 8 + i / 4 * 4) & 15];
    } else {
      read_entries<KIND == kOctets ? 8 : 4, BITS>(row, column, values);
    }
    const float scale =
        level<SCALES_GROUP>(scales_, row, column) * level<OUTER_SCALES_GROUP>(outer_scales_, row, column);
    const float offset =
        level<OFFSETS_GROUP>(offsets_, row, column) * level<OUTER_OFFSETS_GROUP>(outer_offsets_, row, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = OFFSETS_GROUP ? values[i] * scale + offset : values[i] * scale;
  }

 private:
  template <Word kGroup, typename T>
  __device__ float level(const T* numbers, int row, Word column) const {
    if constexpr (kGroup == 0) {
      return 1;
    } else {
      return to_float(numbers[Offset(row) * ((columns_ + kGroup - 1) / kGroup) + column / kGroup]);
    }
  }

  __device__ const Word* words(int row, int words_in_unit) const {
    return reinterpret_cast<const Word*>(codes_) + Offset(row) * units_ * words_in_unit;
  }

  template <typename T>
  __device__ void read_plain(const T* codes, int row, Word column, float (&values)[8]) const {
    load_octet<IS_ALIGNED>(codes + Offset(row) * columns_, column, columns_, values);
  }

  // Two words, each with four neighbouring codes in its bytes. See weights/codes.py.
  template <int kBits>
  __device__ void read_quartets(int row, Word column, Word (&quartets)[2]) const {
    const Word* unit = words(row, kBits) + column / 32 * kBits;
    const Word word = column / 8 % 4;
    if constexpr (kBits == 8) {
      quartets[0] = unit[2 * word];
      quartets[1] = unit[2 * word + 1];
    } else {
      Word nibbles = kBits >= 4 ? unit[word] : kBits > 1 ? unit[word / 2] >> word % 2 * 2 & 0x33333333 : 0;
      if constexpr (kBits == 1 || kBits == 3) nibbles |= (unit[kBits - 1] >> word & 0x11111111) << (kBits - 1);
      quartets[0] = nibbles & 0x0F0F0F0F;
      quartets[1] = nibbles >> 4 & 0x0F0F0F0F;
      if constexpr (kBits == 5 || kBits == 6) {
        constexpr Word kExtra = kBits - 4, kField = 0x01010101 * (2 * kExtra - 1);
        const Word first_bit = word * 2 * kExtra, high = unit[4 + first_bit / 8] >> first_bit % 8;
        quartets[0] |= (high & kField) << 4;
        quartets[1] |= (high >> kExtra & kField) << 4;
      }
    }
  }

  __device__ void read_integers(int row, Word column, float (&values)[8]) const {
    Word quartets[2];
    read_quartets<BITS>(row, column, quartets);
    const float zero = ZERO_POINTS_GROUP ? level<ZERO_POINTS_GROUP>(zero_points_, row, column) : ZERO_POINT;
    constexpr bool kIsWhole = sizeof(ZERO_POINTS) == 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Into the mantissa of 2**23: a conversion from an integer has a quarter of the throughput.
      const float raised = __uint_as_float(__byte_perm(quartets[i / 4], 0x4B000000, 0x7650 + i % 4));
      values[i] = kIsWhole ? raised - (8388608 + zero) : raised - 8388608 - zero;
    }
  }

  // From a codebook, whose entries have `kSize` values. See weights/codebooks.py.
  template <int kSize, int kBits>
  __device__ void read_entries(int row, Word column, float (&values)[8]) const {
    constexpr int kCount = 32 / kSize, kSignBytes = kBits < 12 ? 4 : 0, kUnitBytes = kCount * kBits / 8 + kSignBytes;
    const Byte* unit = reinterpret_cast<const Byte*>(codes_) + (Offset(row) * units_ + column / 32) * kUnitBytes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Word entry = (column % 32 + i) / kSize;
      Word index = unit[entry];
      if constexpr (kBits > 8) {
        const Word first_bit = entry * (kBits - 8);
        index |= (unit[kCount + kSignBytes + first_bit / 8] >> first_bit % 8 & ((1 << (kBits - 8)) - 1)) << 8;
      }
      if constexpr (kSignBytes > 0) index |= (unit[kCount + i % 4] >> (i / 4 * 4 + column / 8 % 4) & 1) << kBits;
      values[i] = to_float(table_[index * kSize + i % kSize]);
    }
  }

  const CODES* codes_;
  const TABLE* table_;
  const SCALES* scales_;
  const OUTER_SCALES* outer_scales_;
  const ZERO_POINTS* zero_points_;
  const OFFSETS* offsets_;
  const OUTER_OFFSETS* outer_offsets_;
  const float* entries_ = nullptr;
  int columns_, units_;
};
