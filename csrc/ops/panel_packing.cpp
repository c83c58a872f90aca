#include "ops/panel_packing.h"

#include <cstring>

namespace octavo {
namespace {

// Turns [output][element] into [element][output], for one panel. Padding stays zero.
template <size_t kElementBytes>
void interleave_panel(const ByteRows& source, int panel, uint8_t* target) {
  const int lanes = std::min(kPanelWidth, source.rows - panel * kPanelWidth);
  const uint8_t* first = source.data + size_t(panel) * kPanelWidth * source.row_bytes;
  const size_t whole = source.row_bytes / kElementBytes, rest = source.row_bytes % kElementBytes;
  // A block of the target stays in the first-level cache while each row is read in order.
  constexpr size_t kBlock = 64;
  for (size_t block = 0; block < whole; block += kBlock) {
    for (int lane = 0; lane < lanes; ++lane) {
      const uint8_t* row = first + lane * source.row_bytes;
      for (size_t i = block; i < std::min(whole, block + kBlock); ++i) {
        std::memcpy(target + (i * kPanelWidth + lane) * kElementBytes, row + i * kElementBytes, kElementBytes);
      }
    }
  }
  for (int lane = 0; lane < lanes && rest > 0; ++lane) {
    std::memcpy(target + (whole * kPanelWidth + lane) * kElementBytes,
                first + lane * source.row_bytes + whole * kElementBytes, rest);
  }
}

void interleave_panel(int element_bytes, const ByteRows& source, int panel, uint8_t* target) {
  if (element_bytes == 1) return interleave_panel<1>(source, panel, target);
  if (element_bytes == 2) return interleave_panel<2>(source, panel, target);
  interleave_panel<4>(source, panel, target);
}

// Each unit's words, and then the bytes that fill no word.
void interleave_units(int unit_bytes, const ByteRows& source, int panel, uint8_t* target) {
  const int lanes = std::min(kPanelWidth, source.rows - panel * kPanelWidth), whole = unit_bytes / 4 * 4;
  const uint8_t* first = source.data + size_t(panel) * kPanelWidth * source.row_bytes;
  for (size_t start = 0; start < source.row_bytes; start += unit_bytes, target += unit_bytes * kPanelWidth) {
    for (int lane = 0; lane < lanes; ++lane) {
      const uint8_t* unit = first + lane * source.row_bytes + start;
      for (int i = 0; i < whole; i += 4) std::memcpy(target + i * kPanelWidth + lane * 4, unit + i, 4);
      for (int i = whole; i < unit_bytes; ++i) target[i * kPanelWidth + lane] = unit[i];
    }
  }
}

}  // namespace

void fill_panels(Context& context, const MatrixSource& source, const PanelLayout& layout, uint8_t* memory) {
  context.pool.for_each(ceil_div(source.codes.rows, kPanelWidth), [&](int panel, int) {
    uint8_t* start = memory + panel * layout.bytes;
    for (int i = 0; i < layout.plane_count; ++i) {
      interleave_panel(element_bytes(source.planes[i].type), source.planes[i].values, panel,
                       start + layout.planes[i].start);
    }
    uint8_t* codes = start + layout.codes_start;
    if (layout.codebook) return interleave_units(layout.unit_bytes, source.codes, panel, codes);
    interleave_panel(element_bytes(source.encoding), source.codes, panel, codes);
  });
}

}  // namespace octavo
