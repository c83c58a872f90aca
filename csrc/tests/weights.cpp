#include "tests/weights.h"

namespace octavo::tests {
namespace {

// Whole numbers that reach 127, so that rounding the table to int8 changes nothing.
const std::vector<float> kTableEntries = {-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127};
// Halves, which span 7 bits.
const std::vector<float> kSmallEntries = {-31.5, -20, -9, -4, -2, -1, -0.5, 0, 0.5, 1.5, 3, 6, 11, 17, 25, 31.5};

// Halves, which span 5 bits.
const std::vector<float> kTinyEntries = {-7.5, -6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 6, 7.5};

void append_bytes(std::vector<uint8_t>& bytes, uint32_t code, int count) {
  for (int i = 0; i < count; ++i) bytes.push_back(uint8_t(code >> 8 * i));
}

// The packing that weights/codes.py describes.
void place_code(uint8_t* row, int bits, int column, uint32_t code) {
  uint8_t* bytes = row + column / 32 * 4 * bits + column % 4;
  const int quartet = column % 32 / 4, extra = bits - 4;
  if (bits == 8) {
    bytes[4 * quartet] = uint8_t(code);
    return;
  }
  if (bits < 4) {
    const int word = quartet / 2, nibble = quartet % 2 * 4;
    if (bits > 1) bytes[word / 2 * 4] |= uint8_t((code & 3) << (nibble + word % 2 * 2));
    if (bits != 2) bytes[(bits - 1) * 4] |= uint8_t(code >> (bits - 1) << (nibble + word));
    return;
  }
  bytes[quartet / 2 * 4] |= uint8_t((code & 15) << quartet % 2 * 4);
  if (extra > 0) bytes[16 + quartet * extra / 8 * 4] |= uint8_t(code >> 4 << quartet * extra % 8);
}

// Appends a unit of random indices and signs, as weights/codebooks.py describes it, and returns its codes.
Integers append_indices(Random& random, const Recipe& recipe, const Integers& codebook, std::vector<uint8_t>& bytes) {
  const int count = 32 / recipe.entry_size, field = recipe.index_bits - 8;
  const bool has_signs = recipe.index_bits != 12;
  uint32_t signs = 0, high = 0;
  Integers codes;
  for (int i = 0; i < count; ++i) {
    const int index = random.below(int(codebook.size()));
    bytes.push_back(uint8_t(index));
    high |= index >> 8 << i * field;
    for (int j = 0; j < recipe.entry_size; ++j) {
      const int column = int(codes.size());
      const uint32_t sign = has_signs ? random.below(2) : 0;
      signs |= sign << (column % 4 * 8 + column / 4 % 2 * 4 + column / 8);
      codes.push_back((codebook[index] >> (j % 4 * 8 + j / 4 * 4) & 15) | sign << 3);
    }
  }
  append_bytes(bytes, signs, has_signs ? 4 : 0);
  append_bytes(bytes, high, count * field / 8);
  return codes;
}

double append_plane_number(Random& random, const Recipe& recipe, ScalarType type, int group,
                           std::vector<uint8_t>& bytes) {
  if (type == ScalarType::kUint4) {
    if (group % 8 == 0) append_bytes(bytes, 0, 4);
    const int value = random.below(16);
    bytes[bytes.size() - 4 + group % 8 / 2] |= uint8_t(value << group % 2 * 4);
    return value;
  }
  if (type == ScalarType::kE8m0) return std::ldexp(1, bytes.emplace_back(uint8_t(120 + random.below(10))) - 127);
  if (type == ScalarType::kInt8 || type == ScalarType::kUint8) {
    const int value = recipe.is_unscaled ? 1 : random.below(256) - (type == ScalarType::kInt8 ? 128 : 0);
    bytes.push_back(uint8_t(value));
    return value;
  }
  const FloatFormat& format = type == ScalarType::kFloat32   ? kSingle
                              : type == ScalarType::kFloat16 ? kHalf
                              : type == ScalarType::kE4m3    ? kE4m3
                                                             : kBrain;
  const uint32_t code = recipe.is_unscaled ? format.bias() << format.mantissa_bits : format.random_code(random);
  append_bytes(bytes, code, format.bytes());
  return format.decode(code);
}

ByteRows byte_rows(const std::vector<uint8_t>& bytes, int rows) { return {bytes.data(), rows, bytes.size() / rows}; }

void round_to_int8(Numbers& values, size_t run, float usual) {
  for (size_t first = 0; first < values.size(); first += run) {
    const size_t end = std::min(first + run, values.size());
    float limit = 0;
    for (size_t i = first; i < end; ++i) limit = std::max(limit, float(std::abs(values[i])));
    // In a superblock, the magnitudes of no unit's codes add up to more than 2,160.
    float largest = usual;
    for (size_t unit = first; unit < end && run > 32; unit += 32) {
      double total = 0;
      for (size_t i = unit; i < unit + 32; ++i) total += std::abs(values[i]);
      if (total > 0) largest = std::min(largest, float(std::floor(2160. * limit / total)));
    }
    // In float32, so that a value beside a tie falls on the kernel's side of it.
    for (size_t i = first; i < end && limit > 0; ++i) {
      values[i] = double(std::nearbyint(float(values[i]) * (largest / limit))) * limit / largest;
    }
  }
}

}  // namespace

bool has_integer_codes(Encoding encoding) { return encoding >= Encoding::kInt4; }

int code_bits(Encoding encoding) {
  if (encoding >= Encoding::kInt1) return 1 + int(encoding) - int(Encoding::kInt1);
  return encoding == Encoding::kInt8 ? 8 : encoding == Encoding::kInt6 ? 6 : encoding == Encoding::kInt5 ? 5 : 4;
}

float largest_activation(Encoding encoding) {
  return encoding == Encoding::kInt4 || (encoding >= Encoding::kInt1 && encoding <= Encoding::kInt3) ? 120 : 127;
}

const FloatFormat& float_format(Encoding encoding) {
  if (encoding == Encoding::kFloat32) return kSingle;
  return encoding == Encoding::kFloat16 ? kHalf : encoding == Encoding::kBfloat16 ? kBrain : kE4m3;
}

Weight::Weight(Context& context, Random& random, const Recipe& recipe, int outputs, int inputs, const Codes& codes)
    : rounds_input_(has_integer_codes(recipe.encoding)),
      run_(recipe.run_of_inputs),
      largest_(largest_activation(recipe.encoding)),
      inputs_(inputs),
      order_(inputs) {
  MatrixSource source{recipe.encoding, inputs, {}, {}, recipe.zero_point, {}, {}};
  std::iota(order_.begin(), order_.end(), 0);
  if (recipe.reorders_inputs) {
    order_ = random.permutation(inputs);
    order_.insert(order_.begin() + inputs / 2, 3, -1);
    source.input_order = order_;
  }
  if (recipe.encoding == Encoding::kTable4) source.table = kTableEntries;
  const bool has_codebook = recipe.encoding == Encoding::kCodebook;
  if (recipe.encoding == Encoding::kSmallTable4 || has_codebook) source.table = kSmallEntries;
  if (recipe.encoding == Encoding::kTinyTable4) source.table = kTinyEntries;
  if (!source.table.empty() && !has_codebook) source.encoding = Encoding::kTable4;
  for (int i = 0; has_codebook && i < 1 << recipe.index_bits; ++i) {
    const uint32_t word = uint32_t(random.below(1 << 16)) << 16 | random.below(1 << 16);
    source.codebook.push_back(word & (recipe.entry_size == 4 ? 0x07070707 : recipe.index_bits < 12 ? 0x77777777 : ~0u));
  }

  const int columns = int(order_.size()), bits = code_bits(recipe.encoding);
  const size_t row_bytes = round_up(columns, 32) * bits / 8;
  const FloatFormat& format = float_format(recipe.encoding);
  std::vector<uint8_t> packed(rounds_input_ && !has_codebook ? outputs * row_bytes : 0);
  std::vector<std::vector<uint8_t>> planes(recipe.planes.size());
  for (int output = 0; output < outputs; ++output) {
    Numbers& row = stored_.emplace_back();
    Numbers numbers(planes.size());
    Integers unit;
    for (int column = 0; column < columns; ++column) {
      double scale = 1, offset = 1, zero_point = recipe.zero_point;
      bool has_offset = false;
      for (size_t i = 0; i < planes.size(); ++i) {
        const PlaneRecipe& plane = recipe.planes[i];
        if (column % plane.group_size == 0)
          numbers[i] = append_plane_number(random, recipe, plane.type, column / plane.group_size, planes[i]);
        if (plane.role == Role::kScale) scale *= numbers[i];
        if (plane.role == Role::kOffset) offset *= numbers[i];
        if (plane.role == Role::kZeroPoint) zero_point = numbers[i];
        has_offset |= plane.role == Role::kOffset;
      }
      double value;
      if (has_codebook) {
        if (column % 32 == 0) unit = append_indices(random, recipe, source.codebook, packed);
        value = source.table[unit[column % 32]];
      } else if (rounds_input_) {
        const uint32_t code = codes ? codes(output, column) : random.below(1 << bits);
        place_code(packed.data() + output * row_bytes, bits, column, code);
        value = source.table.empty() ? code - zero_point : source.table[code];
      } else {
        const uint32_t code = codes ? codes(output, column) : format.random_code(random);
        append_bytes(packed, code, format.bytes());
        value = format.decode(code);
      }
      row.push_back(value * scale + (has_offset ? offset : 0));
    }
  }

  source.codes = byte_rows(packed, outputs);
  for (size_t i = 0; i < planes.size(); ++i) {
    const PlaneRecipe& plane = recipe.planes[i];
    source.planes.push_back({plane.role, plane.type, plane.group_size, byte_rows(planes[i], outputs)});
  }
  matrix = std::make_shared<Matrix>(context, std::move(source));
}

Numbers Weight::row(int output) const {
  Numbers values(inputs_);
  for (size_t column = 0; column < order_.size(); ++column) {
    if (order_[column] >= 0) values[order_[column]] = stored_[output][column];
  }
  return values;
}

Numbers Weight::times(const Numbers& input) const {
  Numbers ordered, sums;
  for (int source : order_) ordered.push_back(source < 0 ? 0 : input[source]);
  if (rounds_input_) round_to_int8(ordered, run_, largest_);
  for (const Numbers& row : stored_) sums.push_back(std::inner_product(row.begin(), row.end(), ordered.begin(), 0.));
  return sums;
}

Numbers Weight::times(const Table& inputs) const {
  Numbers sums;
  for (int row = 0; row < inputs.rows; ++row) append(sums, times(inputs.numbers(row)));
  return sums;
}

}  // namespace octavo::tests
