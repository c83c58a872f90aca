#include "ops/block_format.h"

#include <climits>
#include <map>
#include <numeric>

namespace octavo {
namespace {

constexpr int kMostBlockBytes = 256;
constexpr int kStripWords = kStripBytes / 4;
constexpr int kMostWords = (kMostBlockBytes / kStripBytes + 2 * BlockFormat::kMostPieces) * kStripWords;

uint32_t read_element(const ByteRows& table, int row, int start, int bytes) {
  uint32_t value = 0;
  for (int i = 0; i < bytes; ++i) value |= uint32_t(table.data[row * table.row_bytes + start + i]) << 8 * i;
  return value;
}

uint32_t exponent_bits(ScalarType type) {
  switch (type) {
    case ScalarType::kFloat32:
      return 0x7f800000;
    case ScalarType::kFloat16:
      return 0x7c00;
    case ScalarType::kBfloat16:
      return 0x7f80;
    case ScalarType::kE4m3:
      return 0x7f;
    case ScalarType::kE8m0:
      return 0xff;
    default:
      return 0;
  }
}

template <typename T>
void store_lanes(const uint32_t* values, uint8_t* target) {
  T narrow[kPanelWidth];
  for (int lane = 0; lane < kPanelWidth; ++lane) narrow[lane] = T(values[lane]);
  std::memcpy(target, narrow, sizeof narrow);
}

}  // namespace

BlockFormat::BlockFormat(MatrixSource samples, std::vector<int> piece_bytes)
    : form_(std::move(samples)), piece_bytes_(std::move(piece_bytes)) {
  lay_out(form_, form_.inputs);
  require(!piece_bytes_.empty() && piece_bytes_.size() <= kMostPieces, "a block has one piece or two");
  for (int bytes : piece_bytes_) require(bytes > 0 && bytes <= kMostBlockBytes, "a block's size is out of range");
  const int block_bytes = std::accumulate(piece_bytes_.begin(), piece_bytes_.end(), 0);
  require(block_bytes <= kMostBlockBytes, "a block's size is out of range");
  require(form_.codes.rows == 1 + 8 * block_bytes && form_.input_order.empty(), "samples do not match their format");
  if (is_plain()) {
    require(form_.codes.row_bytes == size_t(piece_bytes_[0]), "floats are stored as they are");
  } else {
    require(form_.inputs % kInputUnit == 0, "a block holds whole units");
    for (const PlaneSource& plane : form_.planes) {
      const int span = plane.group_size * (plane.type == ScalarType::kUint4 ? 8 : 1);
      require(form_.inputs % span == 0, "a block holds whole groups");
    }
    size_t fewest = SIZE_MAX;
    for (int lead = 0; lead < 4; ++lead) {
      std::vector<Element> elements = find_elements(lead);
      size_t count = 0;
      for (const Element& element : elements) count += element.terms.size();
      if (count >= fewest) continue;
      fewest = count;
      lead_ = lead;
      elements_ = std::move(elements);
    }
  }
  form_.codes.data = nullptr;
  for (PlaneSource& plane : form_.planes) plane.values.data = nullptr;
}

std::vector<BlockFormat::Element> BlockFormat::find_elements(int lead) const {
  std::vector<Element> elements;
  const auto add = [&](int index, const ByteRows& table, int start, int bytes, uint32_t exponent) {
    elements.push_back({index, start, bytes, int(table.row_bytes), read_element(table, 0, start, bytes), exponent,
                        find_terms(table, start, bytes, lead)});
    return bytes;
  };
  const int plane_count = int(form_.planes.size());
  for (int i = 0; i < plane_count; ++i) {
    const PlaneSource& plane = form_.planes[i];
    for (int start = 0; start < int(plane.values.row_bytes);) {
      start += add(i, plane.values, start, element_bytes(plane.type), exponent_bits(plane.type));
    }
  }
  // A unit is its words, and then the bytes that fill no word.
  const int code_bytes = int(form_.codes.row_bytes), unit_bytes = code_bytes / (form_.inputs / kInputUnit);
  for (int start = 0; start < code_bytes;) {
    const bool is_rest = start % unit_bytes >= unit_bytes / 4 * 4;
    start += add(plane_count, form_.codes, start, is_rest ? 1 : element_bytes(form_.encoding), 0);
  }
  return elements;
}

std::vector<BlockFormat::Term> BlockFormat::find_terms(const ByteRows& table, int start, int bytes, int lead) const {
  const uint32_t inverted = read_element(table, 0, start, bytes);
  std::map<std::pair<int, int>, uint32_t> masks;
  int sample = 1, first_word = 0;
  for (int size : piece_bytes_) {
    for (int from = 8 * lead; from < 8 * (lead + size); ++from) {
      uint32_t changed = read_element(table, sample++, start, bytes) ^ inverted;
      for (int to = 0; changed != 0; ++to, changed >>= 1) {
        if (changed & 1) masks[{first_word + from / 32, to - from % 32}] |= uint32_t{1} << to;
      }
    }
    first_word += ceil_div(lead + size, kStripBytes) * kStripWords;
  }
  std::vector<Term> terms;
  for (const auto& [move, mask] : masks) terms.push_back({move.first, move.second, mask});
  return terms;
}

MatrixSource BlockFormat::describe(int rows, int blocks) const {
  require(blocks > 0 && blocks <= INT_MAX / kWordBytes / form_.inputs, "a matrix's width is out of range");
  MatrixSource source = form_;
  source.inputs *= blocks;
  source.codes = {nullptr, rows, form_.codes.row_bytes * blocks};
  for (PlaneSource& plane : source.planes) plane.values = {nullptr, rows, plane.values.row_bytes * blocks};
  return source;
}

bool BlockFormat::decode(const PanelRows* pieces, int lanes, int blocks, const PanelLayout& layout,
                         uint8_t* panel) const {
  // With the block transposed first, a term is the same shift and mask in every lane.
  alignas(kStripBytes) uint32_t words[kMostWords][kPanelWidth], live[kPanelWidth], values[kPanelWidth];
  for (int lane = 0; lane < kPanelWidth; ++lane) live[lane] = lane < lanes ? ~uint32_t{0} : 0;
  uint32_t faults = 0;
  for (ptrdiff_t block = 0; block < blocks; ++block) {
    int word = 0;
    for (size_t piece = 0; piece < piece_bytes_.size(); ++piece) {
      const int size = piece_bytes_[piece];
      for (int start = -lead_; start < size; start += kStripBytes, word += kStripWords) {
        for (int lane = 0; lane < kPanelWidth; lane += kStripWords) {
          uint8_t* target = reinterpret_cast<uint8_t*>(words) + (word * kPanelWidth + lane) * 4;
          transpose_square<4>(&pieces[piece][lane], block * size + start, target);
        }
      }
    }
    for (const Element& element : elements_) {
      for (int lane = 0; lane < kPanelWidth; ++lane) values[lane] = element.inverted & live[lane];
      for (const auto [index, shift, mask] : element.terms) {
        if (shift >= 0) {
          for (int lane = 0; lane < kPanelWidth; ++lane) values[lane] ^= words[index][lane] << shift & mask;
        } else {
          for (int lane = 0; lane < kPanelWidth; ++lane) values[lane] ^= words[index][lane] >> -shift & mask;
        }
      }
      if (element.exponent != 0) {
        for (uint32_t value : values) faults |= (value & element.exponent) == element.exponent;
      }
      const size_t table = element.table < layout.plane_count ? layout.planes[element.table].start : layout.codes_start;
      uint8_t* target = panel + table + (block * element.block_bytes + element.start) * kPanelWidth;
      if (element.bytes == 4) {
        store_lanes<uint32_t>(values, target);
      } else if (element.bytes == 2) {
        store_lanes<uint16_t>(values, target);
      } else {
        store_lanes<uint8_t>(values, target);
      }
    }
  }
  return faults == 0;
}

}  // namespace octavo
