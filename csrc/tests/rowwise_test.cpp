#include "ops/elementwise.h"
#include "tests/formulas.h"

namespace octavo::tests {
namespace {

TEST(norms) {
  Random random;
  // Less than a vector, a ragged tail, and enough for several tasks.
  for (int width : {3, 37, 1024}) {
    for (bool centers : {false, true}) {
      begin_case("width " + std::to_string(width) + (centers ? ", layer norm" : ", RMS norm"));
      const Norm norm{random.floats(width), random.floats(centers ? width : 0), 0.01f, centers};
      const Table input = random_table(random, 18, width, 3), residual = random_table(random, 18, width);
      Table sum = input;
      for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += residual.values[i];
      Numbers wanted;
      for (int row = 0; row < sum.rows; ++row) append(wanted, normalized(sum.numbers(row), norm));

      const Table normed = run_in_every_batch(machine, *make_norm(norm, false), {sum});
      expect_near(normed, wanted, 5e-6);
      const std::vector<Table> fused = run_for_all(machine.parallel, *make_norm(norm, true), {input, residual});
      expect(has_same_bits(fused[0], normed) && has_same_bits(fused[1], sum), "the fused norm adds first");
      expect(has_same_bits(run(machine.parallel, *make_add(), {input, residual}), sum), "a sum is exact");
    }
  }
}

TEST(soft_cap) {
  Random random;
  Table input = random_table(random, 5, 43, 100);
  input.row(0)[0] = 1e30f;
  input.row(0)[42] = -1e30f;
  Numbers wanted;
  for (double value : input.values) wanted.push_back(30 * std::tanh(value / 30));
  expect_near(run_in_every_batch(machine, *make_soft_cap(30), {input}), wanted, 1e-6);
}

TEST(gates_serve_runs_of_columns) {
  Random random;
  const Table input = random_table(random, 4, 38);
  for (int count : {1, 19, 38}) {
    begin_case(std::to_string(count) + " gates");
    const Table gates = random_table(random, input.rows, count, 4);
    Numbers wanted;
    for (size_t i = 0; i < input.values.size(); ++i) {
      wanted.push_back(activated(gates.values[i * count / input.width], Activation::kSigmoid) * input.values[i]);
    }
    expect_near(run_in_every_batch(machine, *make_multiply(Activation::kSigmoid), {gates, input}), wanted, 1e-6);
  }
}

TEST(columns_are_scaled_clamped_selected_and_normalised_in_runs) {
  Context& context = machine.parallel;
  const Table table{2, 4, {-3, -3, 2, 2, 4, -4, -1, 1}};
  expect_exact(run(context, *make_scale(0.5f), {table}), {-1.5, -1.5, 1, 1, 2, -2, -0.5, 0.5});
  expect_exact(run(context, *make_clamp(-2, 3), {table}), {-2, -2, 2, 2, 3, -2, -1, 1});
  expect_exact(run(context, *make_select_columns(1, 3), {table}), {-3, 2, -4, -1});
  expect_near(run(context, *make_norm({{1, 2}, {}, 0, false}, false), {table}), {-1, -2, 1, 2, 1, -2, -1, 2}, 1e-6);
  expect(is_refused([&] { run(context, *make_select_columns(1, 5), {table}); }), "a missing column is refused");
}

TEST(rotary_angles_on_two_axes) {
  const std::vector<float> frequencies{1, 0.125f, 0x1p-10f};
  const Integers positions{0, 3, 100000, 7};
  const std::vector<int> axes{0, 1, 0};
  Numbers wanted(12);
  for (int token = 0; token < 2; ++token) {
    for (int i = 0; i < 3; ++i) {
      const double angle = double(positions[2 * token + axes[i]]) * frequencies[i];
      wanted[6 * token + i] = 1.5 * std::cos(angle);
      wanted[6 * token + 3 + i] = 1.5 * std::sin(angle);
    }
  }
  expect_near(run(machine.parallel, *make_rotary_angles(frequencies, axes, 2, 1.5f), {positions}), wanted, 1e-6);
}

TEST(rows_are_selected_replaced_and_joined) {
  Context& context = machine.parallel;
  const Table table{4, 2, {0, 1, 2, 3, 4, 5, 6, 7}};
  expect_exact(run(context, *make_select_rows(), {table, Integers{3, 0, 3}}), {6, 7, 0, 1, 6, 7});
  expect_exact(run(context, *make_replace_rows(), {table, Integers{2}, Table{1, 2, {8, 9}}}), {0, 1, 2, 3, 8, 9, 6, 7});
  expect(has_same_bits(run(context, *make_join_rows(2), {table}), {2, 4, table.values}), "rows are joined in order");
  expect(is_refused([&] { run(context, *make_select_rows(), {table, Integers{4}}); }), "a missing row is refused");
}

}  // namespace
}  // namespace octavo::tests
