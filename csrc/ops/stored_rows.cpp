#include "ops/stored_rows.h"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <unistd.h>

#include <cerrno>
#endif

namespace octavo {
namespace {

// A panel's rows are read at once, with the gaps between them, if that is at most this many times their size.
constexpr size_t kMostSpread = 2;

bool read_at(intptr_t file, uint64_t start, size_t size, uint8_t* target) {
  while (size > 0) {
    const size_t asked = std::min(size, size_t{1} << 30);
#ifdef _WIN32
    OVERLAPPED place{};
    place.Offset = DWORD(start);
    place.OffsetHigh = DWORD(start >> 32);
    DWORD count = 0;
    if (!ReadFile(reinterpret_cast<HANDLE>(file), target, DWORD(asked), &count, &place)) return false;
#else
    const ssize_t count = pread(int(file), target, asked, off_t(start));
    if (count < 0 && errno == EINTR) continue;
#endif
    if (count <= 0) return false;
    start += count;
    target += count;
    size -= count;
  }
  return true;
}

}  // namespace

MatrixSource StoredRows::source() const {
  require(pieces.size() == format.piece_bytes().size(), "a weight's pieces do not match its format");
  require(order.empty() || order.size() == size_t(rows), "a weight's order does not match its rows");
  for (int32_t row : order) require(row >= 0, "a weight's order is out of range");
  for (const FileRows& piece : pieces) require(piece.row_stride <= UINT32_MAX, "a weight's rows are too far apart");
  MatrixSource source = format.describe(rows, blocks);
  source.stored = this;
  return source;
}

size_t StoredRows::scratch_bytes() const {
  size_t total = 2 * BlockFormat::kMargin;
  for (int bytes : format.piece_bytes()) total += kMostSpread * kPanelWidth * blocks * bytes;
  return total;
}

bool StoredRows::read(int first_row, int lanes, uint8_t* scratch, PanelRows* found) const {
  uint64_t stored[kPanelWidth] = {};
  for (int lane = 0; lane < lanes; ++lane) stored[lane] = order.empty() ? first_row + lane : order[first_row + lane];
  const auto [lowest, highest] = std::minmax_element(stored, stored + lanes);
  scratch += BlockFormat::kMargin;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto [file, start, stride] = pieces[i];
    const size_t row_bytes = size_t(blocks) * format.piece_bytes()[i], room = kMostSpread * kPanelWidth * row_bytes;
    const uint64_t span = (*highest - *lowest) * stride + row_bytes;
    if (span <= room && !read_at(file, start + *lowest * stride, size_t(span), scratch)) return false;
    for (int lane = 0; lane < lanes; ++lane) {
      uint8_t* row = scratch + (span <= room ? (stored[lane] - *lowest) * stride : lane * row_bytes);
      if (span > room && !read_at(file, start + stored[lane] * stride, row_bytes, row)) return false;
      found[i][lane] = row;
    }
    scratch += room;
  }
  return true;
}

}  // namespace octavo
