#include "ops/experts.h"
#include "ops/router.h"
#include "tests/formulas.h"

namespace octavo::tests {
namespace {

TEST(a_sigmoid_router_with_a_bias_scales_and_groups) {
  Random random;
  constexpr int kCount = 21, kGroupSize = 7, kTop = 4;
  const std::vector<float> bias = random.floats(kCount, 0.5), scales = random.floats(kCount);
  const Input logits = random_table(random, 35, kCount, 3);
  Buffer indices, weights;
  make_router({kCount, kTop, true, true, 0.25, 3, 2}, bias, scales)
      ->run(machine.parallel, {&logits}, {&indices, &weights});

  Numbers wanted;
  for (int row = 0; row < logits.rows(); ++row) {
    Numbers scores, ranked, totals;
    for (int i = 0; i < kCount; ++i) {
      scores.push_back(activated(logits.floats()[row * kCount + i], Activation::kSigmoid));
      ranked.push_back(scores[i] + bias[i]);
    }
    for (auto first = ranked.begin(); first != ranked.end(); first += kGroupSize) {
      const Integers order = ranking({first, first + kGroupSize});
      totals.push_back(first[order[0]] + first[order[1]]);
    }
    std::fill_n(ranked.begin() + ranking(totals).back() * kGroupSize, kGroupSize, -10);
    const Integers best = ranking(ranked);
    expect(std::equal(best.begin(), best.begin() + kTop, indices.integers() + row * kTop),
           "the best experts are chosen");
    double total = 0.25;
    for (int i = 0; i < kTop; ++i) total += scores[best[i]];
    for (int i = 0; i < kTop; ++i) wanted.push_back(scores[best[i]] / total * scales[best[i]]);
  }
  expect_near(table_of(weights), wanted, 1e-6);
}

// Every matrix is the identity, so the biases alone tell gate from up.
TEST(an_expert_with_biases_and_a_clamped_swiglu) {
  Random random;
  constexpr int kWidth = 19;
  Table ones = filled_table(kWidth, kWidth, 0);
  for (int i = 0; i < kWidth; ++i) ones.row(i)[i] = 1;
  MatrixSource source{};
  source.encoding = Encoding::kFloat32;
  source.inputs = kWidth;
  source.codes = {reinterpret_cast<const uint8_t*>(ones.values.data()), kWidth, kWidth * sizeof(float)};
  const auto identity = std::make_shared<Matrix>(machine.serial, source);
  const Expert expert{
      {identity, random.floats(kWidth)}, {identity, random.floats(kWidth)}, {identity, random.floats(kWidth)}};
  const Table input = random_table(random, 3, kWidth, 3);
  Numbers wanted;
  for (int i = 0; i < 3 * kWidth; ++i) {
    const double x = input.values[i], gate = std::min(x + expert.gate.bias[i % kWidth], 1.5);
    const double up = std::clamp(x + expert.up.bias[i % kWidth], -1.5, 1.5);
    wanted.push_back(0.5 * (activated(gate, Activation::kQuickGelu) * (up + 1) + expert.down.bias[i % kWidth]));
  }
  const auto op = make_experts({expert}, ClampedSwiglu{1.702f, 1.5f});
  expect_near(run(machine.parallel, *op, {input, Integers{0, 0, 0}, filled_table(3, 1, 0.5f)}), wanted, 1e-6);
}

}  // namespace
}  // namespace octavo::tests
