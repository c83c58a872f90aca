#include "ops/matrix.h"

#include <cmath>
#include <cstring>
#include <numeric>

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

bool is_integer(Encoding encoding) { return encoding >= Encoding::kInt4; }

struct CodeSize {
  int bits;           // of one weight
  int element_bytes;  // that stay together when outputs are interleaved
};

CodeSize code_size(Encoding encoding) {
  constexpr CodeSize kSizes[] = {{32, 4}, {16, 2}, {16, 4}, {8, 1}, {4, 4}, {5, 4}, {6, 4}, {8, 4}, {4, 4}};
  return kSizes[int(encoding)];
}

int scalar_bytes(ScalarType type) { return type == ScalarType::kFloat32 ? 4 : type < ScalarType::kInt8 ? 2 : 1; }

// A table is rounded to int8, so that it shares the integer kernels. Of the scales that use most of that
// range, this takes the one that fits the entries best.
void round_table(const std::vector<float>& table, PanelLayout& layout) {
  require(table.size() == 16, "a table has 16 entries");
  float largest = 1e-30f, least_error = HUGE_VALF;
  for (float entry : table) {
    require(std::isfinite(entry), "a table's entries must be finite");
    largest = std::max(largest, std::abs(entry));
  }
  for (float levels = 127; levels > 96; levels -= 0.125f) {
    const float step = largest / levels;
    float error = 0;
    for (float entry : table) error += std::pow(std::round(entry / step) * step - entry, 2.f);
    if (!(error < least_error)) continue;
    least_error = error;
    layout.scale_factor = step;
    for (int i = 0; i < 16; ++i) layout.table[i] = uint8_t(std::round(table[i] / step) + 128);
  }
  layout.zero_point = 128;
}

void lay_out_planes(const MatrixSource& source, int columns, PanelLayout& layout) {
  const std::vector<PlaneSource>& planes = source.planes;
  require(planes.size() <= std::size(layout.planes), "a matrix has too many planes");
  require(source.encoding < Encoding::kFloat8 ? planes.empty() : !planes.empty() && planes[0].role == Role::kScale,
          "quantised matrices, and no others, have scales");
  int common_size = 0;
  for (const PlaneSource& plane : planes) {
    require(plane.group_size > 0, "a group cannot be empty");
    if (plane.group_size < columns) common_size = std::gcd(common_size, plane.group_size);
  }
  require(common_size % 16 == 0, "a group's size must be a multiple of 16");
  layout.group_size = common_size == 0 ? layout.inputs : common_size % kInputUnit ? 16 : common_size;
  layout.group_count = planes.empty() ? 0 : ceil_div(layout.inputs, layout.group_size);

  for (const PlaneSource& plane : planes) {
    const int index = layout.plane_count++, count = ceil_div(columns, std::min(columns, plane.group_size));
    require(index == 0 || (planes[index - 1].role <= plane.role && planes[index - 1].role != Role::kZeroPoint),
            "a matrix's planes are out of order");
    require(
        plane.values.rows == source.codes.rows && plane.values.row_bytes == size_t(count) * scalar_bytes(plane.type),
        "a plane does not match its matrix");
    layout.planes[index] = {plane.role, plane.type, count, plane.group_size / layout.group_size, layout.codes_start};
    layout.codes_start += round_up(int(plane.values.row_bytes) * kPanelWidth, 64);
    layout.has_offsets |= plane.role != Role::kScale;
  }
  require(!layout.has_offsets || is_integer(source.encoding), "only integer codes have offsets");
}

PanelLayout lay_out(const MatrixSource& source, int columns) {
  require(source.codes.rows > 0 && source.inputs > 0, "a matrix cannot be empty");
  require(source.zero_point >= 0 && source.zero_point < 256, "a zero point is out of range");
  PanelLayout layout{};
  layout.encoding = source.encoding;
  layout.inputs = round_up(columns, kInputUnit);
  layout.zero_point = source.zero_point;
  layout.scale_factor = source.encoding == Encoding::kFloat8 ? kE4m3Factor : 1;
  if (source.encoding == Encoding::kTable4) round_table(source.table, layout);
  lay_out_planes(source, columns, layout);
  const size_t bits = code_size(source.encoding).bits;
  require(source.codes.row_bytes == (is_integer(source.encoding) ? layout.inputs : columns) * bits / 8,
          "a matrix's rows do not match its width");
  layout.bytes = layout.codes_start + layout.inputs * bits / 8 * kPanelWidth;
  return layout;
}

}  // namespace

Matrix::Matrix(Context& context, MatrixSource source)
    : kernels_(context.kernels),
      product_(is_integer(source.encoding) ? kernels_.integers : kernels_.floats),
      outputs_(source.codes.rows),
      inputs_(source.inputs),
      input_order_(std::move(source.input_order)),
      columns_(input_order_.empty() ? inputs_ : int(input_order_.size())),
      layout_(lay_out(source, columns_)),
      row_bytes_(product_.row_bytes(layout_)) {
  for (int32_t input : input_order_) require(input >= -1 && input < inputs_, "the input order is out of range");
  memory_ = context.weights.allocate(layout_.bytes * panel_count());
  context.pool.for_each(panel_count(), [&](int panel, int) {
    uint8_t* start = memory_.get() + panel * layout_.bytes;
    for (int i = 0; i < layout_.plane_count; ++i) {
      interleave_panel(scalar_bytes(source.planes[i].type), source.planes[i].values, panel,
                       start + layout_.planes[i].start);
    }
    interleave_panel(code_size(source.encoding).element_bytes, source.codes, panel, start + layout_.codes_start);
  });
}

bool Matrix::takes_same_tiles(const Matrix& other) const {
  if (&product_ != &other.product_ || input_order_ != other.input_order_) return false;
  const PanelLayout& theirs = other.layout_;
  return !is_integer(layout_.encoding) ||
         (layout_.encoding == theirs.encoding && layout_.zero_point == theirs.zero_point &&
          layout_.group_size == theirs.group_size && layout_.has_offsets == theirs.has_offsets);
}

void Matrix::prepare_tile(const float* input, int rows, float* scratch, uint8_t* tile) const {
  if (!input_order_.empty()) {
    float* target = scratch;
    for (int row = 0; row < rows; ++row, input += inputs_) {
      for (int32_t source : input_order_) *target++ = source < 0 ? 0 : input[source];
    }
    input = scratch;
  }
  product_.prepare_tile(layout_, input, rows, columns_, tile);
}

Panel Matrix::open_panel(int index, float* scratch) const {
  float* offsets = scratch + group_floats() / 2;
  kernels_.decode_groups(layout_, panel_start(index), scratch, offsets);
  return {layout_, panel_start(index) + layout_.codes_start, scratch, offsets};
}

Prefetch Matrix::prefetch(int index, int pass, int pass_count) const {
  if (pass_count == 1) return {panel_start(index) + layout_.codes_start + kPrefetchBytes, 64};
  // Only the first pass would touch memory, so each pass prefetches a part of the next panel.
  const size_t part = layout_.bytes / pass_count, lines = (layout_.bytes - layout_.codes_start) / 64;
  return {panel_start(index + 1) + pass * part, (part + lines - 1) / lines};
}

void Matrix::read_row(int row, float* scratch, float* output) const {
  const Panel panel = open_panel(row / kPanelWidth, scratch);
  if (input_order_.empty()) return product_.unpack_row(panel, row % kPanelWidth, inputs_, output);
  float* stored = scratch + group_floats();
  product_.unpack_row(panel, row % kPanelWidth, columns_, stored);
  std::fill_n(output, inputs_, 0.f);
  for (int i = 0; i < columns_; ++i) {
    if (input_order_[i] >= 0) output[input_order_[i]] += stored[i];
  }
}

}  // namespace octavo
