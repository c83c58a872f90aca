#include "ops/linear.h"
#include "tests/weights.h"

namespace octavo::tests {
namespace {

// Two blocks of rows, and no size that fills a vector. The last slot leaves every matrix alone.
constexpr int kRows = 201, kOutputs = 45, kInputs = 107, kSlots = 3;

// Cuts the values to normal numbers of float16, and returns their bits.
std::vector<uint16_t> cut_to_float16(Table& table) {
  std::vector<uint16_t> bits;
  for (float& value : table.values) {
    int exponent;
    const int significand = int(std::frexp(std::max(std::abs(value), 0x1p-14f), &exponent) * 2048);
    bits.push_back(uint16_t((value < 0) << 15 | (exponent + 14) << 10 | (significand - 1024)));
    value = std::ldexp(float(value < 0 ? -significand : significand), exponent - 11);
  }
  return bits;
}

struct Adapted {
  Projection projection;
  Numbers product;
};

// A matrix with an update in float32 in slot 0, and one in float16 in slot 1.
Adapted adapted(Machine& machine, Random& random, const std::shared_ptr<AdapterRows>& rows, const Integers& ranks,
                const Table& input, const Integers& slots) {
  constexpr float kScale = 0.75;
  const Weight weight(machine.parallel, random, Recipe{Encoding::kBfloat16}, kOutputs, kInputs);
  const auto updates = std::make_shared<Updates>(rows, kOutputs, kInputs);
  Numbers product = weight.times(input);
  for (int slot = 0; slot < 2; ++slot) {
    const int rank = ranks[slot];
    Table down = random_table(random, rank, kInputs, 0.2), up = random_table(random, kOutputs, rank);
    const std::vector<uint16_t> down_bits = cut_to_float16(down), up_bits = cut_to_float16(up);
    Arena arena;
    const auto load = [&](const auto* down_values, const auto* up_values) {
      updates->load(slot, std::make_shared<LowRank>(arena, down_values, up_values, kScale, rank, kOutputs, kInputs));
    };
    slot == 0 ? load(down.row(0), up.row(0)) : load(down_bits.data(), up_bits.data());
    for (int row = 0; row < kRows; ++row) {
      for (int r = 0; r < rank && slots[row] == slot; ++r) {
        const Numbers weights = down.numbers(r);
        const double narrow = kScale * std::inner_product(weights.begin(), weights.end(), input.row(row), 0.0);
        for (int output = 0; output < kOutputs; ++output)
          product[row * kOutputs + output] += narrow * up.row(output)[r];
      }
    }
  }
  return {{weight.matrix, {}, updates}, product};
}

TEST(each_row_adds_its_own_low_rank_update) {
  Random random;
  const Table input = random_table(random, kRows, kInputs);
  const auto rows = std::make_shared<AdapterRows>(kSlots);
  Integers slots(kRows);
  for (int32_t& slot : slots) slot = random.below(kSlots + 1) - 1;
  const Adapted first = adapted(machine, random, rows, {16, 5}, input, slots);
  const Adapted second = adapted(machine, random, rows, {1, 17}, input, slots);
  Numbers fused(2 * first.product.size()), gated;
  for (size_t i = 0; i < first.product.size(); ++i) {
    const size_t at = 2 * i - i % kOutputs;
    fused[at] = first.product[i];
    fused[at + kOutputs] = second.product[i];
    gated.push_back(first.product[i] * second.product[i]);
  }

  const auto check = [&](const char* name, const std::shared_ptr<Op>& op, const Numbers& expected) {
    begin_case(name);
    rows->assign(slots.data(), kRows);
    const Table together = run(machine.parallel, *op, {input});
    expect_near(together, expected, 1e-5);
    for (int row = 0; row < kRows; ++row) {
      rows->assign(&slots[row], 1);
      const Table alone = run(machine.serial, *op, {input.slice(row, 1)});
      expect(has_same_bits(alone, together.slice(row, 1)), "a row alone has the same bits");
    }
  };
  check("fused", make_linear({first.projection, second.projection}, Activation::kIdentity), fused);
  check("gated", make_gated_linear(first.projection, second.projection, Activation::kIdentity), gated);
  const int32_t absent = kSlots;
  expect(is_refused([&] { rows->assign(&absent, 1); }), "a slot that does not exist is refused");
}

}  // namespace
}  // namespace octavo::tests
