#include "ops/panel_packing.h"

#include <atomic>

#include "ops/stored_rows.h"

namespace octavo {
namespace {

// Turns [output][element] into [element][output]. Padding stays zero.
template <int kBytes>
void interleave(const PanelRows& rows, size_t row_bytes, uint8_t* target) {
  // A stretch of the target stays in the first-level cache while a few rows at a time are read in order.
  constexpr size_t kStretch = 256;
  const size_t whole = row_bytes / kStripBytes * kStripBytes;
  for (size_t stretch = 0; stretch < whole; stretch += kStretch) {
    for (int lane = 0; lane < kPanelWidth; lane += kStripBytes / kBytes) {
      for (size_t i = stretch; i < std::min(whole, stretch + kStretch); i += kStripBytes) {
        transpose_square<kBytes>(&rows[lane], i, target + i * kPanelWidth + lane * kBytes);
      }
    }
  }
  for (size_t i = whole; i < row_bytes; ++i) {
    uint8_t* column = target + i / kBytes * kBytes * kPanelWidth + i % kBytes;
    for (int lane = 0; lane < kPanelWidth; ++lane) column[lane * kBytes] = rows[lane][i];
  }
}

void interleave(int element_bytes, const PanelRows& rows, size_t row_bytes, uint8_t* target) {
  if (element_bytes == 1) return interleave<1>(rows, row_bytes, target);
  if (element_bytes == 2) return interleave<2>(rows, row_bytes, target);
  interleave<4>(rows, row_bytes, target);
}

// Each unit's words, and then the bytes that fill no word.
void interleave_units(int unit_bytes, const PanelRows& rows, size_t row_bytes, uint8_t* target) {
  const int whole = unit_bytes / 4 * 4;
  for (size_t start = 0; start < row_bytes; start += unit_bytes, target += unit_bytes * kPanelWidth) {
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      const uint8_t* unit = rows[lane] + start;
      for (int i = 0; i < whole; i += 4) std::memcpy(target + i * kPanelWidth + lane * 4, unit + i, 4);
      for (int i = whole; i < unit_bytes; ++i) target[i * kPanelWidth + lane] = unit[i];
    }
  }
}

struct PanelFiller {
  const MatrixSource& source;
  const PanelLayout& layout;
  // The row of each output that the last panel lacks.
  const uint8_t* zeros;

  int lane_count(int panel) const { return std::min(kPanelWidth, source.codes.rows - panel * kPanelWidth); }

  PanelRows rows_of(const ByteRows& table, int panel) const {
    PanelRows rows;
    rows.fill(zeros);
    for (int lane = 0; lane < lane_count(panel); ++lane) {
      rows[lane] = table.data + size_t(panel * kPanelWidth + lane) * table.row_bytes;
    }
    return rows;
  }

  void fill_codes(const PanelRows& rows, uint8_t* start) const {
    uint8_t* codes = start + layout.codes_start;
    if (layout.codebook) return interleave_units(layout.unit_bytes, rows, source.codes.row_bytes, codes);
    interleave(element_bytes(source.encoding), rows, source.codes.row_bytes, codes);
  }

  void copy(int panel, uint8_t* start) const {
    for (int i = 0; i < layout.plane_count; ++i) {
      const PlaneSource& plane = source.planes[i];
      interleave(element_bytes(plane.type), rows_of(plane.values, panel), plane.values.row_bytes,
                 start + layout.planes[i].start);
    }
    fill_codes(rows_of(source.codes, panel), start);
  }

  // Returns whether the file had sound rows.
  bool read(int panel, uint8_t* scratch, uint8_t* start) const {
    const StoredRows& stored = *source.stored;
    PanelRows pieces[BlockFormat::kMostPieces];
    for (PanelRows& rows : pieces) rows.fill(zeros);
    if (!stored.read(panel * kPanelWidth, lane_count(panel), scratch, pieces)) return false;
    if (!stored.format.is_plain()) return stored.format.decode(pieces, lane_count(panel), stored.blocks, layout, start);
    fill_codes(pieces[0], start);
    return true;
  }
};

}  // namespace

void fill_panels(Context& context, const MatrixSource& source, const PanelLayout& layout, const PanelMemory& memory) {
  const size_t scratch_bytes = source.stored ? source.stored->scratch_bytes() : 0;
  const size_t longest_row = std::max(layout.bytes, scratch_bytes) / kPanelWidth;
  const std::vector<uint8_t> zeros((source.codes.rows % kPanelWidth ? longest_row : 0) + 2 * BlockFormat::kMargin);
  const PanelFiller filler{source, layout, zeros.data() + BlockFormat::kMargin};
  const int panel_count = ceil_div(source.codes.rows, kPanelWidth);
  if (!source.stored) {
    return context.pool.for_each(panel_count, [&](int panel, int) { filler.copy(panel, memory.start(panel)); });
  }
  context.reserve_for_threads(scratch_bytes / sizeof(float));
  std::atomic<bool> is_sound{true};
  context.pool.for_each(panel_count, [&](int panel, int thread) {
    uint8_t* scratch = reinterpret_cast<uint8_t*>(context.floats_of(thread));
    if (is_sound && !filler.read(panel, scratch, memory.start(panel))) is_sound = false;
  });
  if (!is_sound) throw ReadError("a weight's file is cut off or damaged");
}

}  // namespace octavo
