#include "ops/matrix_layout.h"

#include <cmath>
#include <mutex>
#include <numeric>
#include <set>

namespace octavo {
namespace {

// Of one weight, for all but a codebook.
int code_bits(Encoding encoding) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 5, 6, 8, 4, 4, 4, 1, 2, 3};
  return kBits[int(encoding)];
}

size_t plane_row_bytes(ScalarType type, int columns) {
  return type == ScalarType::kUint4 ? ceil_div(columns, 8) * 4 : size_t(columns) * element_bytes(type);
}

// Takes a table whose entries are small multiples of a power of two, as those of GGUF and FP4 are.
bool keep_table(const std::vector<float>& table, float largest, PanelLayout& layout) {
  for (float step = 1; largest / step <= 127 && step > 1e-3f; step /= 2) {
    if (std::any_of(table.begin(), table.end(), [=](float entry) { return std::fmod(entry, step) != 0; })) continue;
    const bool is_tiny = largest / step < 16, is_small = largest / step < 64;
    layout.encoding = is_tiny ? Encoding::kTinyTable4 : is_small ? Encoding::kSmallTable4 : Encoding::kTable4;
    layout.zero_point = is_tiny ? 16 : is_small ? 64 : 128;
    layout.scale_factor = step;
    for (int i = 0; i < 16; ++i) layout.table[i] = uint8_t(table[i] / step + layout.zero_point);
    return true;
  }
  return false;
}

// A table is rounded to int8, so that it shares the integer kernels. Of the scales that use most of that
// range, this takes the one that fits the entries best.
void round_table(const std::vector<float>& table, PanelLayout& layout) {
  require(table.size() == 16, "a table has 16 entries");
  float largest = 1e-30f, least_error = HUGE_VALF;
  for (float entry : table) {
    require(std::isfinite(entry), "a table's entries must be finite");
    largest = std::max(largest, std::abs(entry));
  }
  if (keep_table(table, largest, layout)) return;
  for (float levels = 127; levels > 96; levels -= 0.125f) {
    const float step = largest / levels;
    float error = 0;
    for (float entry : table) error += std::pow(std::round(entry / step) * step - entry, 2.f);
    if (!(error < least_error)) continue;
    least_error = error;
    layout.scale_factor = step;
    for (int i = 0; i < 16; ++i) layout.table[i] = uint8_t(std::round(table[i] / step) + 128);
  }
  layout.encoding = Encoding::kTable4;
  layout.zero_point = 128;
}

// There are a handful of codebooks, and thousands of small experts. So they share one copy, which stays in the cache.
const uint32_t* shared_copy(std::vector<uint32_t> words) {
  static std::mutex mutex;
  static std::set<std::vector<uint32_t>> copies;
  const std::lock_guard<std::mutex> lock(mutex);
  return copies.insert(std::move(words)).first->data();
}

// The size of a unit tells the layouts of weights/codebooks.py apart.
void lay_out_codebook(const MatrixSource& source, PanelLayout& layout) {
  const int bytes = layout.unit_bytes = int(source.codes.row_bytes / (layout.inputs / kInputUnit));
  const size_t entries = bytes == 6                  ? 4096
                         : bytes == 9                ? 1024
                         : bytes == 13               ? 512
                         : bytes == 8 || bytes == 12 ? 256
                                                     : 0;
  require(entries > 0 && source.codebook.size() == entries, "a codebook does not match its indices");
  std::vector<uint32_t> words(source.codebook.begin(), source.codebook.end());
  if (bytes >= 12) {
    words.assign(kHalfTableSize / 2 + 1, 0);
    for (size_t i = 0; i < entries; ++i) {
      const uint32_t entry = uint32_t(source.codebook[i]);
      words[i / 2] |= ((entry | entry >> 12) & 0xffff) << i % 2 * 16;
    }
  }
  layout.codebook = shared_copy(std::move(words));
}

void lay_out_planes(const MatrixSource& source, int columns, PanelLayout& layout) {
  const std::vector<PlaneSource>& planes = source.planes;
  require(planes.size() <= std::size(layout.planes), "a matrix has too many planes");
  require(source.encoding < Encoding::kFloat8 ? planes.empty() : !planes.empty() && planes[0].role == Role::kScale,
          "quantised matrices, and no others, have scales");
  int group_size = is_integer(source.encoding) ? kSliceInputs : kFloatPiece;
  for (const PlaneSource& plane : planes) {
    require(plane.group_size > 0, "a group cannot be empty");
    if (plane.group_size < columns) group_size = std::gcd(group_size, plane.group_size);
  }
  require(group_size >= kSmallestGroup, "a group's size must be a multiple of 16");
  layout.group_bits = std::ilogb(group_size);

  for (const PlaneSource& plane : planes) {
    const int index = layout.plane_count++, count = ceil_div(columns, std::min(columns, plane.group_size));
    require(index == 0 || (planes[index - 1].role <= plane.role && planes[index - 1].role != Role::kZeroPoint),
            "a matrix's planes are out of order");
    require(plane.values.rows == source.codes.rows && plane.values.row_bytes == plane_row_bytes(plane.type, count),
            "a plane does not match its matrix");
    const int groups_per_column = ceil_div(count == 1 ? layout.inputs : plane.group_size, group_size);
    layout.planes[index] = {plane.role, plane.type, count, groups_per_column, layout.codes_start};
    layout.codes_start += round_up(int(plane.values.row_bytes) * kPanelWidth, 64);
    layout.has_offsets |= plane.role != Role::kScale;
  }
  const auto are_k_levels = [&](size_t first) {
    const PlaneSource &fine = planes[first], &coarse = planes[first + 1];
    return fine.role == coarse.role && (fine.type == ScalarType::kUint8 || fine.type == ScalarType::kInt8) &&
           fine.group_size == group_size && coarse.type == ScalarType::kFloat16 && coarse.group_size == kSuperblock;
  };
  layout.has_k_levels =
      is_integer(source.encoding) && columns % kSuperblock == 0 && group_size <= kInputUnit &&
      (planes.size() == 2 || (planes.size() == 4 && planes[2].role == Role::kOffset && are_k_levels(2))) &&
      are_k_levels(0);
  // Q4_K. Its own error hides that of the coarser activations. For wider codes, it would not.
  layout.has_superblocks = layout.has_k_levels && source.encoding == Encoding::kInt4 && group_size == kInputUnit &&
                           source.zero_point == 0 && planes.size() == 4 && planes[0].type == ScalarType::kUint8 &&
                           planes[2].type == ScalarType::kUint8;
  layout.has_superblocks_of_halves = layout.has_k_levels && source.encoding == Encoding::kInt6 &&
                                     group_size == kSmallestGroup && source.zero_point == 32 && planes.size() == 2 &&
                                     planes[0].type == ScalarType::kInt8;
  layout.has_plain_scales = planes.size() == 1 && planes[0].type == ScalarType::kFloat16 &&
                            planes[0].group_size == kInputUnit && group_size == kInputUnit && layout.scale_factor == 1;
  require(!layout.has_offsets || is_integer(source.encoding), "only integer codes have offsets");
}

}  // namespace

int element_bytes(Encoding encoding) {
  return encoding == Encoding::kFloat16 ? 2 : encoding == Encoding::kFloat8 ? 1 : 4;
}

int element_bytes(ScalarType type) {
  return type == ScalarType::kFloat32 || type == ScalarType::kUint4 ? 4 : type < ScalarType::kInt8 ? 2 : 1;
}

PanelLayout lay_out(const MatrixSource& source, int columns) {
  require(source.codes.rows > 0 && source.inputs > 0, "a matrix cannot be empty");
  require(source.zero_point >= 0 && source.zero_point < 256, "a zero point is out of range");
  PanelLayout layout{};
  layout.is_expanded = source.encoding >= Encoding::kInt1;
  layout.encoding = layout.is_expanded ? Encoding::kInt4 : source.encoding;
  layout.inputs = round_up(columns, kInputUnit);
  layout.zero_point = source.zero_point;
  layout.scale_factor = source.encoding == Encoding::kFloat8 ? kE4m3Factor : 1;
  const bool has_codebook = source.encoding == Encoding::kCodebook;
  if (source.encoding == Encoding::kTable4 || has_codebook) round_table(source.table, layout);
  lay_out_planes(source, columns, layout);
  if (has_codebook) {
    lay_out_codebook(source, layout);
  } else {
    layout.unit_bytes = code_bits(source.encoding) * kInputUnit / 8;
  }
  const size_t padded_bytes = size_t(layout.inputs / kInputUnit) * layout.unit_bytes;
  require(source.codes.row_bytes ==
              (is_integer(source.encoding) ? padded_bytes : size_t(columns) * layout.unit_bytes / kInputUnit),
          "a matrix's rows do not match its width");
  // Whole cache lines.
  layout.bytes = layout.codes_start + (padded_bytes + padded_bytes % 2) * kPanelWidth;
  return layout;
}

}  // namespace octavo
