#include "ops/stored_rows.h"

#include <cstdio>

#include "ops/panel_packing.h"
#include "tests/harness.h"

#ifdef _WIN32
#include <io.h>
#endif

namespace octavo::tests {
namespace {

using Octets = std::vector<uint8_t>;

Octets noise(size_t size) {
  Octets octets(size);
  uint32_t state = uint32_t(size);
  for (uint8_t& octet : octets) octet = uint8_t((state = state * 1664525 + 1013904223) >> 24);
  return octets;
}

class TemporaryFile {
 public:
  explicit TemporaryFile(const Octets& content) : file_(std::tmpfile(), [](FILE* file) { std::fclose(file); }) {
    expect(file_ && std::fwrite(content.data(), 1, content.size(), file_.get()) == content.size(), "a file is made");
    std::fflush(file_.get());
  }
#ifdef _WIN32
  intptr_t handle() const { return _get_osfhandle(_fileno(file_.get())); }
#else
  intptr_t handle() const { return fileno(file_.get()); }
#endif

 private:
  std::unique_ptr<FILE, void (*)(FILE*)> file_;
};

Octets panels_of(Context& context, const MatrixSource& source) {
  const PanelLayout layout = lay_out(source, source.inputs);
  const int count = ceil_div(source.codes.rows, kPanelWidth);
  const PanelMemory memory = context.panels.allocate(context.pool, count, layout.bytes);
  fill_panels(context, source, layout, memory);
  return {memory.start(0), memory.start(count)};
}

bool is_unreadable(Context& context, const StoredRows& stored) {
  try {
    panels_of(context, stored.source());
  } catch (const ReadError&) {
    return true;
  }
  return false;
}

// A made-up format for 32 weights of 4 bits. One piece has a float16 and 16 bytes of codes, and the other a byte.
struct DecodedBlocks {
  Octets codes, group_scales, scales;

  void add(const uint8_t* first, uint8_t second) {
    scales.insert(scales.end(), first, first + 2);
    for (int i = 0; i < 16; ++i) codes.push_back(uint8_t(first[2 + i] << 3 ^ first[17 - i] >> 2 ^ 0x81));
    group_scales.push_back(uint8_t((second & 63) - 32));
  }

  MatrixSource source(int blocks) const {
    const int rows = int(group_scales.size()) / blocks;
    const size_t count = blocks;
    const std::vector<PlaneSource> planes = {
        {Role::kScale, ScalarType::kInt8, 32, {group_scales.data(), rows, count}},
        {Role::kScale, ScalarType::kFloat16, 32, {scales.data(), rows, 2 * count}}};
    return {Encoding::kInt4, 32 * blocks, {codes.data(), rows, 16 * count}, planes, 8, {}, {}};
  }
};

TEST(blocks_from_a_file_make_the_panels_that_their_decoded_form_makes) {
  DecodedBlocks samples;
  for (int bit = -1; bit < 19 * 8; ++bit) {
    uint8_t block[19] = {};
    if (bit >= 0) block[bit / 8] = uint8_t(1 << bit % 8);
    samples.add(block, block[18]);
  }
  const BlockFormat format(samples.source(1), {18, 1});
  expect(is_refused([&] { BlockFormat(samples.source(1), {18}); }), "samples of another size are refused");

  constexpr int kRows = 131, kStoredBlocks = 7, kStride = 18 * kStoredBlocks, kSecondStart = kRows * kStride;
  Octets content = noise(kRows * kStoredBlocks * 19);
  for (int i = 1; i < kSecondStart; i += 18) content[i] &= 0xbf;
  const TemporaryFile file(content);
  for (const int blocks : {1, 4, 7}) {
    for (const int step : {1, 2, 50}) {
      begin_case(std::to_string(blocks) + " blocks of rows that are " + std::to_string(step) + " apart");
      const size_t skipped = kStoredBlocks - blocks;
      const FileRows first{file.handle(), 18 * skipped, kStride};
      StoredRows stored{format, {first, {file.handle(), kSecondStart + skipped, kStoredBlocks}}, kRows, blocks, {}};
      DecodedBlocks wanted;
      for (int i = 0; i < kRows; ++i) {
        const int row = i * step % kRows;
        if (step > 1) stored.order.push_back(row);
        for (size_t block = row * kStoredBlocks + skipped; block < size_t(row + 1) * kStoredBlocks; ++block) {
          wanted.add(&content[18 * block], content[kSecondStart + block]);
        }
      }
      expect(panels_of(machine.parallel, stored.source()) == panels_of(machine.serial, wanted.source(blocks)),
             "the panels are the same");
      ++stored.pieces[1].start;
      expect(is_unreadable(machine.parallel, stored), "a file that ends early is refused");
    }
  }
  content[kSecondStart - 17] = 0x7c;
  const TemporaryFile infinite(content);
  const std::vector<FileRows> pieces = {{infinite.handle(), 0, kStride}, {file.handle(), kSecondStart, kStoredBlocks}};
  expect(is_unreadable(machine.parallel, {format, pieces, kRows, kStoredBlocks, {}}), "an infinite scale is refused");
}

TEST(floats_from_a_file_are_interleaved_at_any_width) {
  for (const Encoding encoding : {Encoding::kFloat32, Encoding::kFloat16, Encoding::kBfloat16}) {
    for (const int inputs : {1, 7, 64, 301}) {
      constexpr int kRows = 45;
      const size_t size = encoding == Encoding::kFloat32 ? 4 : 2, element = element_bytes(encoding);
      const size_t row_bytes = inputs * size;
      const Octets content = noise(kRows * row_bytes), samples(33 * size);
      const TemporaryFile file(content);
      const BlockFormat format({encoding, 1, {samples.data(), int(1 + 8 * size), size}, {}, 0, {}, {}}, {int(size)});
      const StoredRows stored{format, {{file.handle(), 0, row_bytes}}, kRows, inputs, {}};
      const Octets found = panels_of(machine.parallel, stored.source());
      Octets wanted(found.size());
      for (size_t i = 0; i < content.size(); ++i) {
        const size_t row = i / row_bytes, byte = i % row_bytes, panel = row / kPanelWidth * (found.size() / 2);
        wanted[panel + (byte / element * kPanelWidth + row % kPanelWidth) * element + byte % element] = content[i];
      }
      expect(found == wanted, "each value lies in its lane, and the padding is zero");
    }
  }
}

}  // namespace
}  // namespace octavo::tests
