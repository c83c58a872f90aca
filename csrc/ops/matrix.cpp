#include "ops/matrix.h"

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

}  // namespace

Matrix::Matrix(Context& context, Encoding encoding, int inputs, const ByteRows& codes)
    : encoding_(encoding), outputs_(codes.rows), inputs_(inputs) {
  const size_t value_bytes = encoding == Encoding::kFloat32 ? 4 : 2;
  require(outputs_ > 0 && inputs_ > 0, "a matrix cannot be empty");
  require(codes.row_bytes == inputs * value_bytes, "a matrix's rows do not match its width");
  panel_bytes_ = padded_inputs() * value_bytes * kPanelWidth;
  codes_ = context.weights.allocate(panel_bytes_ * panel_count());
  const auto interleave = encoding == Encoding::kFloat16 ? interleave_panel<2> : interleave_panel<4>;
  context.pool.for_each(panel_count(),
                        [&](int panel, int) { interleave(codes, panel, codes_.get() + panel * panel_bytes_); });
}

}  // namespace octavo
