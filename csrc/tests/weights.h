// Matrices in every encoding, each beside the numbers that it stands for.
#pragma once

#include "ops/matrix.h"
#include "tests/formulas.h"

namespace octavo::tests {

struct PlaneRecipe {
  Role role;
  ScalarType type;
  int group_size;
};

struct Recipe {
  Encoding encoding;
  int zero_point = 0;
  std::vector<PlaneRecipe> planes = {};
  bool reorders_inputs = false;
  // Every number in the planes is 1.
  bool is_unscaled = false;
  // For a codebook: the codes in an entry, and the bits of an index. Only those of 12 bits have no signs.
  int entry_size = 0, index_bits = 0;
  // How many rounded inputs should share a scale.
  int run_of_inputs = 32;
};

constexpr int kWholeRow = 1 << 20;

bool has_integer_codes(Encoding encoding);
// Of the codes that `Weight` takes: for a codebook, those that its entries hold.
int code_bits(Encoding encoding);
// What the largest of some inputs is rounded to.
float largest_activation(Encoding encoding);
const FloatFormat& float_format(Encoding encoding);

class Weight {
 public:
  using Codes = std::function<uint32_t(int output, int column)>;

  // With no `codes`, they are random.
  Weight(Context& context, Random& random, const Recipe& recipe, int outputs, int inputs, const Codes& codes = {});

  Numbers row(int output) const;
  // For integer codes, the input is rounded to int8 first, in runs of stored columns.
  Numbers times(const Numbers& input) const;
  Numbers times(const Table& inputs) const;

  std::shared_ptr<const Matrix> matrix;

 private:
  const bool rounds_input_;
  const int run_;
  const float largest_;
  const int inputs_;
  // The input of each stored column, or -1 for padding.
  Integers order_;
  std::vector<Numbers> stored_;
};

}  // namespace octavo::tests
