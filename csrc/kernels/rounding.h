// Rounds activations to int8, in units of 32 or superblocks of 256, within one token. Real models have outlier
// channels, which a scale for the whole token would let ruin the rest, and a scale across tokens would tie a token to
// its batch.
#pragma once

#include "kernels/integer_codes.h"

namespace octavo::OCTAVO_ISA {

struct RoundedSlice {
  uint32_t quartets[kSliceUnits][kQuartets];
  float scales[kSliceUnits];
  // What a `Dot` starts from, so that it counts from the centre: for each unit, or for each half of one. After those of
  // whole units come Winograd's.
  uint32_t starts[2 * kSliceUnits];
  // Of the rounded activations, to multiply the offsets. Superblocks take pairs of int16, without the scales.
  union {
    float group_sums[kSliceGroups];
    uint32_t unit_sums[kSliceUnits / 2];
  };
};

// For 4-bit codes it leaves room to add one to an activation within a byte, as winograd.h does.
template <int kBits>
constexpr int kLargestActivation = kBits == 4 ? 120 : 127;

constexpr int kUnitVectors = kInputUnit / kLanes;

// Lane i of the result combines all the lanes of vector_at(first + i).
template <int kCount = kLanes, typename VectorAt, typename Combine>
OCTAVO_INLINE Floats reduce_each(int first, const VectorAt& vector_at, const Combine& combine) {
  if constexpr (kCount == 1) {
    return vector_at(first);
  } else {
    const Floats a = reduce_each<kCount / 2>(first, vector_at, combine);
    const Floats b = reduce_each<kCount / 2>(first + kCount / 2, vector_at, combine);
    return combine(alternate_lanes<0>(a, b), alternate_lanes<1>(a, b));
  }
}

// Lane i of the result is the sum of vectors[i].
OCTAVO_NOINLINE inline Floats sum_each(const Floats* vectors) {
  return reduce_each(0, [&](int i) { return vectors[i]; }, [](Floats a, Floats b) { return a + b; });
}

// In a superblock, a unit's product with codes of up to 15 must fit int16. So before they are rounded, the magnitudes
// of its codes add up to no more than this.
constexpr int kLargestTotal = 2160;
static_assert(15 * (kLargestTotal + kInputUnit / 2) <= INT16_MAX);

// The code of a superblock's largest magnitude. It is whole, so equal magnitudes stay exact, and it is less than usual
// only where a unit's are all near the largest.
OCTAVO_INLINE float largest_code_for(float largest, float unit_total) {
  const float code = kLargestTotal * (largest / unit_total);
  return float(code < kLargestActivation<4> ? larger(int(code), kLargestTotal / kInputUnit) : kLargestActivation<4>);
}

// Combines the magnitudes in each of kLanes units.
template <typename Combine>
OCTAVO_INLINE Floats reduce_magnitudes(const float* input, const Combine& combine) {
  const auto of_unit = [&](int unit) {
    Floats result = abs(load(input + unit * kInputUnit));
    OCTAVO_UNROLL for (int i = kLanes; i < kInputUnit; i += kLanes) {
      result = combine(result, abs(load(input + unit * kInputUnit + i)));
    }
    return result;
  };
  return reduce_each(0, of_unit, combine);
}

// Writes the codes and the scales, and gives the codes as floats too.
OCTAVO_NOINLINE inline void round_units(const float* input, float largest_code, bool has_superblocks,
                                        RoundedSlice& slice, Floats* codes) {
  alignas(64) float factors[kSliceUnits], totals[kSliceUnits], largest_codes[kSliceUnits];
  for (int unit = 0; unit < kSliceUnits; unit += kLanes) {
    const float* units = input + unit * kInputUnit;
    store(factors + unit, reduce_magnitudes(units, [](Floats a, Floats b) { return max(a, b); }));
    if (has_superblocks) store(totals + unit, reduce_magnitudes(units, [](Floats a, Floats b) { return a + b; }));
    store(largest_codes + unit, splat(largest_code));
  }
  for (int first = 0; first < kSliceUnits && has_superblocks; first += kSuperblockUnits) {
    float limit = factors[first], total = totals[first];
    for (int unit = first + 1; unit < first + kSuperblockUnits; ++unit) {
      limit = factors[unit] > limit ? factors[unit] : limit;
      total = totals[unit] > total ? totals[unit] : total;
    }
    const float code = largest_code_for(limit, total);
    for (int unit = first; unit < first + kSuperblockUnits; ++unit) factors[unit] = limit, largest_codes[unit] = code;
  }
  for (int unit = 0; unit < kSliceUnits; unit += kLanes) {
    const Floats limits = load(factors + unit), largest = load(largest_codes + unit);
    store(slice.scales + unit, limits * (splat(1) / largest));
    store(factors + unit, largest / max(splat(1e-30f), limits));
  }
  for (int unit = 0; unit < kSliceUnits; ++unit) {
    OCTAVO_UNROLL for (int i = 0; i < kInputUnit; i += kLanes) {
      const Floats whole = round_to_even(load(input + unit * kInputUnit + i) * splat(factors[unit]));
      store_int8(reinterpret_cast<uint8_t*>(slice.quartets[unit]) + i, whole);
      *codes++ = whole;
    }
  }
}

// The sums of a part's codes at the first two places of each quartet, and at the last two, come from one exact float.
constexpr float kLater = 4096;
constexpr float kPlaceWeights[16] = {1, 1, kLater, kLater, 1, 1, kLater, kLater,
                                     1, 1, kLater, kLater, 1, 1, kLater, kLater};

// Writes the starts and the groups' sums.
template <bool kHasShortSums, int kParts>
OCTAVO_NOINLINE void sum_codes(const PanelLayout& layout, const Floats* codes, int centre, RoundedSlice& slice) {
  constexpr int kPartVectors = kUnitVectors / kParts, kCount = kSliceUnits * kParts;
  alignas(64) float sums[kCount];
  for (int first = 0; first < kCount; first += kLanes) {
    Floats parts[kLanes];
    OCTAVO_UNROLL for (Floats& part : parts) {
      part = *codes++;
      OCTAVO_UNROLL for (int v = 1; v < kPartVectors; ++v) part = part + *codes++;
      if constexpr (kHasShortSums) part = part * load(kPlaceWeights);
    }
    Floats total = sum_each(parts);
    const Floats factor = splat(float(-centre));
    if constexpr (kHasShortSums) {
      const Floats later = round_to_even(total * splat(1 / kLater)), earlier = total - later * splat(kLater);
      store_words(slice.starts + first, (to_words(earlier * factor) & splat_word(0xffff)) | to_words(later * factor)
                                                                                                << 16);
      total = earlier + later;
    } else {
      store_words(slice.starts + first, to_words(total * factor));
    }
    store(sums + first, total);
  }
  // Integers cannot carry a NaN to the logits, so the scales do.
  if (layout.has_superblocks) {
    for (int unit = 0; unit < kSliceUnits; ++unit) {
      if (sums[unit] != sums[unit]) slice.scales[unit - unit % kSuperblockUnits] = NAN;
    }
    for (int unit = 0; unit < kSliceUnits; unit += kLanes) store_int16(slice.unit_sums + unit / 2, load(sums + unit));
    return;
  }
  for (int part = 0; part < kCount; ++part) slice.scales[part / kParts] += sums[part] * 0;
  for (int part = 0; part < kCount; ++part) sums[part] *= slice.scales[part / kParts];
  const int parts_per_group = (kCount << layout.group_bits) / kSliceInputs;
  if (parts_per_group == 1) return void(memcpy(slice.group_sums, sums, sizeof sums));
  for (int part = 0, group = 0; part < kCount; ++group) {
    float sum = 0;
    for (const int end = part + parts_per_group; part < end; ++part) sum += sums[part];
    slice.group_sums[group] = sum;
  }
}

// `codes` has room for those of a slice, as floats.
inline void round_slice(const PanelLayout& layout, const float* input, int width, RoundedSlice& slice, Floats* codes) {
  float padded[kSliceInputs];
  if (width < kSliceInputs) {
    memcpy(padded, input, width * sizeof(float));
    memset(padded + width, 0, (kSliceInputs - width) * sizeof(float));
    input = padded;
  }
  with_integer_codes(layout.encoding, [&](auto kind) {
    using Codes = decltype(kind);
    using Step = Dot<Codes::kBits>;
    round_units(input, kLargestActivation<Codes::kBits>, layout.has_superblocks, slice, codes);
    bool has_halves = false;
    with_scaling<Codes>(layout, [&](auto scaling) { has_halves = parts_of(decltype(scaling)::value) == 2; });
    const auto sum = has_halves ? sum_codes<Step::kHasShortSums, 2> : sum_codes<Step::kHasShortSums, 1>;
    sum(layout, codes, centre_of<Codes::kBits>(layout) - Step::kOrigin, slice);
  });
}

}  // namespace octavo::OCTAVO_ISA
