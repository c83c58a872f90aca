#include "ops/linear.h"
#include "tests/weights.h"

namespace octavo::tests {
namespace {

TEST(each_row_adds_its_own_low_rank_update) {
  Random random;
  // Two blocks of rows, and no size that fills a vector. The last slot leaves the matrix alone.
  constexpr int kRows = 201, kOutputs = 45, kInputs = 107, kSlots = 3, kRanks[] = {16, 5};
  const Weight weight(machine.parallel, random, Recipe{Encoding::kBfloat16}, kOutputs, kInputs);
  const Table input = random_table(random, kRows, kInputs);
  const auto rows = std::make_shared<AdapterRows>(kSlots);
  const auto updates = std::make_shared<Updates>(rows, kOutputs, kInputs);
  const auto op = make_linear({{weight.matrix, {}, updates}}, Activation::kIdentity);
  Integers slots(kRows);
  for (int32_t& slot : slots) slot = random.below(kSlots + 1) - 1;

  Numbers expected = weight.times(input);
  for (int slot = 0; slot < 2; ++slot) {
    const int rank = kRanks[slot];
    const Table down = random_table(random, rank, kInputs, 0.2), up = random_table(random, kOutputs, rank);
    Arena arena;
    updates->load(slot, std::make_shared<LowRank>(arena, down.row(0), up.row(0), 1.f, rank, kOutputs, kInputs));
    for (int row = 0; row < kRows; ++row) {
      for (int r = 0; r < rank && slots[row] == slot; ++r) {
        const Numbers weights = down.numbers(r);
        const double narrow = std::inner_product(weights.begin(), weights.end(), input.row(row), 0.0);
        for (int output = 0; output < kOutputs; ++output)
          expected[row * kOutputs + output] += narrow * up.row(output)[r];
      }
    }
  }
  rows->assign(slots.data(), kRows);
  const Table together = run_for_all(machine.parallel, *op, {input})[0];
  expect_near(together, expected, 1e-5);
  for (int row = 0; row < kRows; ++row) {
    rows->assign(&slots[row], 1);
    const Table alone = run_for_all(machine.serial, *op, {input.slice(row, 1)})[0];
    expect(alone.values == together.slice(row, 1).values, "a row alone has the same bits");
  }
}

}  // namespace
}  // namespace octavo::tests
