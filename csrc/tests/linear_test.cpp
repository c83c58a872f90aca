#include "ops/linear.h"

#include "ops/experts.h"
#include "ops/router.h"
#include "tests/weights.h"

namespace octavo::tests {
namespace {

constexpr double kProductTolerance = 1e-5;
constexpr PlaneRecipe kHalfScales{Role::kScale, ScalarType::kFloat16, 32};

std::vector<Recipe> all_recipes() {
  std::vector<Recipe> recipes = {
      {Encoding::kFloat32},
      {Encoding::kFloat16},
      {Encoding::kBfloat16},
      {Encoding::kFloat8, 0, {{Role::kScale, ScalarType::kFloat32, kWholeRow}}},
      {Encoding::kFloat8, 0, {{Role::kScale, ScalarType::kBfloat16, 16}}},
      {Encoding::kInt4, 8, {kHalfScales, {Role::kZeroPoint, ScalarType::kUint8, 32}}, true},
      {Encoding::kInt8, 128, {{Role::kScale, ScalarType::kBfloat16, kWholeRow}}},
      {Encoding::kTable4, 0, {{Role::kScale, ScalarType::kFloat32, 64}}},
      {Encoding::kTable4, 0, {{Role::kScale, ScalarType::kFloat32, 16}}},
      {Encoding::kSmallTable4, 0, {{Role::kScale, ScalarType::kE8m0, 32}}},
      {Encoding::kTinyTable4, 0, {{Role::kScale, ScalarType::kE8m0, 32}}},
      {Encoding::kTinyTable4,
       0,
       {{Role::kScale, ScalarType::kE4m3, 16}, {Role::kScale, ScalarType::kFloat32, kWholeRow}}},
      {Encoding::kInt1, 0, {kHalfScales}},
      {Encoding::kInt2,
       0,
       {{Role::kScale, ScalarType::kUint4, 16}, kHalfScales, kHalfScales, {Role::kOffset, ScalarType::kUint4, 32}}},
      {Encoding::kInt3, 4, {kHalfScales}},
  };
  for (const auto& [entry_size, index_bits] : {std::pair{8, 12}, {8, 8}, {8, 10}, {4, 8}, {4, 9}}) {
    recipes.push_back({Encoding::kCodebook, 0, {kHalfScales}, false, false, entry_size, index_bits});
  }
  for (Encoding encoding : {Encoding::kInt4, Encoding::kInt5, Encoding::kInt6, Encoding::kInt8}) {
    recipes.push_back({encoding, 1 << (code_bits(encoding) - 1), {kHalfScales}});
    // Two levels of scales and of offsets, as in GGUF's K types.
    recipes.push_back({encoding,
                       0,
                       {{Role::kScale, ScalarType::kFloat16, 64},
                        {Role::kScale, ScalarType::kInt8, 16},
                        {Role::kOffset, ScalarType::kFloat16, 64},
                        {Role::kOffset, ScalarType::kUint8, 32}}});
  }
  return recipes;
}

template <typename Body>
void for_each_recipe(const Body& body) {
  int index = 0;
  for (const Recipe& recipe : all_recipes()) {
    begin_case("recipe " + std::to_string(index++));
    body(recipe);
  }
}

std::shared_ptr<Op> plain_linear(const Weight& weight) {
  return make_linear({{weight.matrix, {}}}, Activation::kIdentity);
}

Numbers gated_product(const Weight& gate, const Weight& up, const Numbers& input, Activation activation) {
  Numbers values = gate.times(input);
  const Numbers factors = up.times(input);
  for (size_t i = 0; i < values.size(); ++i) values[i] = activated(values[i], activation) * factors[i];
  return values;
}

TEST(products_in_every_encoding) {
  Random random;
  for_each_recipe([&](const Recipe& recipe) {
    // Neither side fills its last panel or unit.
    const Weight weight(machine.parallel, random, recipe, 45, 107);
    Table input = random_table(random, 47, 107);
    input.row(1)[40] = 300;
    std::fill_n(input.row(2), 64, 0.f);
    expect_near(run_in_every_batch(machine, *plain_linear(weight), {input}), weight.times(input), kProductTolerance);
  });
}

TEST(products_and_embeddings_of_several_slices) {
  Random random;
  std::vector<Recipe> recipes = all_recipes();
  // Groups that cross the borders of slices.
  recipes.push_back(
      {Encoding::kInt4, 8, {{Role::kScale, ScalarType::kFloat16, 96}, {Role::kZeroPoint, ScalarType::kUint8, 384}}});
  recipes.push_back(
      {Encoding::kInt5, 3, {{Role::kScale, ScalarType::kFloat32, 1024}, {Role::kScale, ScalarType::kUint8, 48}}});
  for (size_t index = 0; index < recipes.size(); ++index) {
    begin_case("recipe " + std::to_string(index));
    const Weight weight(machine.serial, random, recipes[index], 3, 1100);
    const Table input = random_table(random, 13, 1100);
    const Table whole = run(machine.serial, *plain_linear(weight), {input});
    expect_near(whole, weight.times(input), kProductTolerance);
    expect(has_same_bits(run(machine.serial, *plain_linear(weight), {input.slice(4, 1)}), whole.slice(4, 1)),
           "the batch changes no bit");
    expect_near(run(machine.serial, *make_embedding(weight.matrix, 1, std::nullopt), {Integers{2}}), weight.row(2),
                1e-6);
  }
}

TEST(products_of_several_blocks_of_rows) {
  Random random;
  for (const Recipe& recipe : {Recipe{Encoding::kBfloat16}, Recipe{Encoding::kInt4, 8, {kHalfScales}}}) {
    const Weight weight(machine.parallel, random, recipe, 33, 64);
    const Table input = random_table(random, 401, 64);
    expect_near(run_in_every_batch(machine, *plain_linear(weight), {input}), weight.times(input), kProductTolerance);
  }
}

// Bit i of a row's number picks the extreme for every fourth column from i on. The next bit flips every other 16.
Table extreme_inputs(int width, float largest) {
  Table input = filled_table(32, width, largest);
  for (int row = 0; row < input.rows; ++row) {
    for (int i = 0; i < width; ++i) input.row(row)[i] *= (row >> i % 4 ^ (row & i) >> 4) & 1 ? -1 : 1;
  }
  return input;
}

// Random data never reaches the sums at which 16 bits saturate. These stay under 2^24, where float32 is exact.
TEST(extreme_integers_are_exact) {
  Random random;
  for (Encoding encoding : {Encoding::kInt4, Encoding::kInt5, Encoding::kInt6, Encoding::kInt8, Encoding::kTable4,
                            Encoding::kSmallTable4, Encoding::kTinyTable4}) {
    const int top = (1 << code_bits(encoding)) - 1;
    const Table input = extreme_inputs(128, largest_activation(encoding));
    for (int zero_point : {0, top / 2 + 1, top}) {
      for (int group_size : {16, 32}) {
        begin_case("encoding " + std::to_string(int(encoding)) + ", zero point " + std::to_string(zero_point));
        const Recipe recipe{encoding, zero_point, {{Role::kScale, ScalarType::kFloat32, group_size}}, false, true};
        const Weight weight(machine.serial, random, recipe, 32, input.width,
                            [&](int output, int column) { return output >> column % 4 & 1 ? 0 : top; });
        expect_exact(run(machine.serial, *plain_linear(weight), {input}), weight.times(input));
        expect_exact(run(machine.serial, *plain_linear(weight), {input.slice(15, 1)}), weight.times(input.numbers(15)));
      }
    }
  }
}

Recipe k_recipe(Encoding encoding, int group_size, ScalarType type, bool has_offsets) {
  Recipe recipe{encoding, has_offsets ? 0 : 1 << (code_bits(encoding) - 1)};
  for (Role role : {Role::kScale, Role::kOffset}) {
    if (role == Role::kOffset && !has_offsets) break;
    recipe.planes.push_back({role, type, group_size});
    recipe.planes.push_back({role, ScalarType::kFloat16, 256});
  }
  if (encoding == Encoding::kInt4 && has_offsets) recipe.run_of_inputs = 256;
  return recipe;
}

TEST(products_with_superblocks) {
  Random random;
  for (const Recipe& recipe : {k_recipe(Encoding::kInt4, 32, ScalarType::kUint8, true),
                               k_recipe(Encoding::kInt5, 32, ScalarType::kUint8, true),
                               k_recipe(Encoding::kInt6, 16, ScalarType::kInt8, false),
                               k_recipe(Encoding::kInt4, 32, ScalarType::kInt8, false)}) {
    begin_case("encoding " + std::to_string(int(recipe.encoding)));
    const Weight weight(machine.serial, random, recipe, 19, 768);
    Table input = random_table(random, 44, 768);
    input.row(1)[300] = 300;
    std::fill_n(input.row(2), 256, 0.f);
    const auto op = plain_linear(weight);
    expect_near(run_in_every_batch(machine, *op, {input}), weight.times(input), kProductTolerance);
    expect_near(run(machine.serial, *make_embedding(weight.matrix, 1, std::nullopt), {Integers{18}}), weight.row(18),
                1e-6);
    for (float fault : {NAN, HUGE_VALF}) {
      input.row(0)[700] = fault;
      expect(std::isnan(run(machine.serial, *op, {input.slice(0, 1)}).row(0)[5]), "the fault is passed on");
    }

    const int top = (1 << code_bits(recipe.encoding)) - 1;
    const Weight extreme(machine.serial, random, recipe, 16, 256,
                         [&](int output, int column) { return output >> column % 4 & 1 ? 0 : top; });
    input = extreme_inputs(256, 1);
    expect_near(run(machine.serial, *plain_linear(extreme), {input}), extreme.times(input), kProductTolerance);
    // One flat unit among small ones, which would take Q4_K's sum past 16 bits.
    input = filled_table(2, 256, 0.01f);
    std::fill_n(input.row(0) + 64, 32, 0.7f);
    std::fill_n(input.row(1) + 224, 32, -0.7f);
    input.row(0)[70] = input.row(1)[230] = 0.1f;
    expect_near(run(machine.serial, *plain_linear(extreme), {input}), extreme.times(input), kProductTolerance);
  }
}

TEST(both_vendors_kernels_give_the_same_bits) {
  if (machine.instruction_set != "avx512") return;
  Context other("avx512_of_other_vendor", 1);
  expect(other.kernels.integers.multiply != machine.serial.kernels.integers.multiply, "they are other kernels");
  std::vector<Recipe> recipes = all_recipes();
  recipes.push_back(k_recipe(Encoding::kInt4, 32, ScalarType::kUint8, true));
  for (size_t index = 0; index < recipes.size(); ++index) {
    if (!has_integer_codes(recipes[index].encoding)) continue;
    begin_case("recipe " + std::to_string(index));
    const auto linear_on = [&](Context& context) {
      Random random;
      return plain_linear(Weight(context, random, recipes[index], 17, 768));
    };
    const auto ours = linear_on(machine.serial), theirs = linear_on(other);
    Random random;
    const Table input = random_table(random, 43, 768), wanted = run(machine.serial, *ours, {input});
    // One tile, a few, and many, each of several heights.
    for (int rows : {1, 6, 7, 19, 43}) {
      expect(has_same_bits(run(other, *theirs, {input.slice(0, rows)}), wanted.slice(0, rows)), "no bit differs");
    }
  }
}

// Every finite code of the narrow types, with the subnormal ones. For float32, a sample of every exponent.
TEST(extreme_floats_are_exact) {
  Random random;
  Table identity = filled_table(8, 8, 0);
  for (int i = 0; i < identity.rows; ++i) identity.row(i)[i] = 1;
  for (Encoding encoding : {Encoding::kFloat32, Encoding::kFloat16, Encoding::kBfloat16, Encoding::kFloat8}) {
    begin_case("encoding " + std::to_string(int(encoding)));
    const FloatFormat& format = float_format(encoding);
    Recipe recipe{encoding, 0, {}, false, true};
    if (encoding == Encoding::kFloat8) recipe.planes = {{Role::kScale, ScalarType::kFloat32, kWholeRow}};
    const int count = format.bytes() == 1 ? 1 << 8 : format.bytes() == 2 ? 1 << 16 : 1 << 11;
    const Weight weight(machine.serial, random, recipe, count / 8, 8, [&](int output, int column) {
      const uint32_t index = output * 8 + column, code = format.bytes() == 4 ? index << 21 | 0x1fffff : index;
      return std::abs(format.decode(code)) <= format.largest ? code : 0;
    });
    expect_exact(run(machine.serial, *plain_linear(weight), {identity}), weight.times(identity));
  }
}

TEST(a_fault_reaches_its_own_row_and_no_other) {
  Random random;
  for_each_recipe([&](const Recipe& recipe) {
    const Weight weight(machine.serial, random, recipe, 32, 64);
    Table input = random_table(random, 3, 64);
    input.row(0)[5] = NAN;
    input.row(2)[63] = HUGE_VALF;
    const Table output = run(machine.serial, *plain_linear(weight), {input});
    for (int i = 0; i < output.width; ++i) {
      expect(!std::isfinite(output.row(0)[i]) && !std::isfinite(output.row(2)[i]), "the fault is passed on");
    }
    expect_near(output.slice(1, 1), weight.times(input.numbers(1)), kProductTolerance);
  });
}

TEST(fused_and_gated_products_with_every_activation) {
  Random random;
  const Weight first(machine.serial, random, {Encoding::kBfloat16}, 37, 50);
  const Weight second(machine.serial, random, {Encoding::kInt4, 8, {kHalfScales}}, 37, 50);
  const std::vector<float> first_bias = random.floats(37), second_bias = random.floats(37);
  const Projection gate{first.matrix, first_bias}, up{second.matrix, second_bias};
  Table input = random_table(random, 15, 50, 0.5);
  // One row goes past the range of exp.
  for (int i = 0; i < input.width; ++i) input.row(3)[i] *= 100;
  const Numbers gates = first.times(input), ups = second.times(input);
  for (Activation activation : {Activation::kIdentity, Activation::kSilu, Activation::kGelu, Activation::kGeluTanh,
                                Activation::kQuickGelu, Activation::kRelu}) {
    begin_case("activation " + std::to_string(int(activation)));
    Numbers fused(2 * gates.size()), gated;
    for (size_t i = 0; i < gates.size(); ++i) {
      const size_t column = i % 37, at = 2 * i - column;
      fused[at] = activated(gates[i] + first_bias[column], activation);
      fused[at + 37] = activated(ups[i] + second_bias[column], activation);
      gated.push_back(fused[at] * (ups[i] + second_bias[column]));
    }
    expect_near(run_in_every_batch(machine, *make_linear({gate, up}, activation), {input}), fused, kProductTolerance);
    expect_near(run_in_every_batch(machine, *make_gated_linear(gate, up, activation), {input}), gated,
                kProductTolerance);
  }
}

TEST(embeddings_in_every_encoding) {
  Random random;
  for_each_recipe([&](const Recipe& recipe) {
    const Weight weight(machine.serial, random, recipe, 45, 107);
    const Integers ids = random.permutation(45);
    Numbers wanted;
    for (int id : ids) append(wanted, weight.row(id));
    for (double& value : wanted) value *= 3;
    const auto whole = make_embedding(weight.matrix, 3, std::nullopt);
    expect_near(run(machine.parallel, *whole, {ids}), wanted, 1e-6);
    expect(is_refused([&] { run(machine.serial, *whole, {Integers{45}}); }), "an id past the table is refused");

    wanted = weight.row(44);
    wanted.resize(3 * 107);
    expect_near(run(machine.parallel, *make_embedding(weight.matrix, 1, 100), {Integers{144, 99, 145}}), wanted, 1e-6);
  });
}

// (x, router logits) -> the experts' output.
class RoutedExperts : public Op {
 public:
  RoutedExperts(std::shared_ptr<Op> router, std::shared_ptr<Op> experts)
      : Op("routed_experts", 2, 1), router_(std::move(router)), experts_(std::move(experts)) {}

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    Buffer indices, weights;
    router_->run(context, {inputs[1]}, {&indices, &weights});
    experts_->run(context, {inputs[0], &indices, &weights}, outputs);
  }

 private:
  const std::shared_ptr<Op> router_, experts_;
};

TEST(router_and_experts) {
  Random random;
  constexpr int kExperts = 5, kChosen = 2, kWidth = 21, kInner = 35;
  std::vector<Weight> gates, ups, downs;
  std::vector<Expert> experts;
  for (int i = 0; i < kExperts; ++i) {
    gates.emplace_back(machine.serial, random, Recipe{Encoding::kInt8, 128, {kHalfScales}}, kInner, kWidth);
    ups.emplace_back(machine.serial, random, Recipe{Encoding::kBfloat16}, kInner, kWidth);
    downs.emplace_back(machine.serial, random, Recipe{Encoding::kFloat16}, kWidth, kInner);
    experts.push_back({{gates[i].matrix, {}}, {ups[i].matrix, {}}, {downs[i].matrix, {}}});
  }
  // Enough for more than one group of experts.
  const Table input = random_table(random, 219, kWidth);
  Table router = random_table(random, input.rows, kExperts, 3);
  std::fill_n(router.row(4), kExperts, 1.f);
  for (bool normalizes : {false, true}) {
    Numbers wanted(input.values.size());
    for (int row = 0; row < input.rows; ++row) {
      const Numbers scores = softmax(router.numbers(row));
      const Integers order = ranking(scores);
      const double total = normalizes ? scores[order[0]] + scores[order[1]] : 1;
      for (int e : {order[0], order[1]}) {
        const Numbers result = downs[e].times(gated_product(gates[e], ups[e], input.numbers(row), Activation::kSilu));
        for (int i = 0; i < kWidth; ++i) wanted[row * kWidth + i] += result[i] * scores[e] / total;
      }
    }
    const RoutedExperts op(make_router({kExperts, kChosen, normalizes}), make_experts(experts, Activation::kSilu));
    expect_near(run_in_every_batch(machine, op, {input, router}), wanted, kProductTolerance);
  }
}

// A fused product and the experts, from the same weights each time. The first expert takes every token.
std::vector<Table> products_on(Context& context, int rows, int width) {
  Random random;
  const auto projection = [&](int outputs, int inputs) {
    return Projection{Weight(context, random, {Encoding::kInt4, 8, {kHalfScales}}, outputs, inputs).matrix, {}};
  };
  std::vector<Expert> experts;
  for (int i = 0; i < 3; ++i) experts.push_back({projection(64, width), projection(64, width), projection(width, 64)});
  const auto fused = make_linear({projection(100, width), projection(7, width), projection(64, width)}, {});
  const Table input = random_table(random, rows, width);
  Table logits = random_table(random, rows, 3);
  for (int row = 0; row < rows; ++row) logits.row(row)[0] = 2;
  const RoutedExperts mixture(make_router({3, 2, true}), make_experts(experts, Activation::kSilu));
  return {run(context, *fused, {input}), run(context, mixture, {input, logits})};
}

TEST(the_order_of_tasks_on_numa_nodes_changes_no_bit) {
  if (machine.instruction_set != usable_instruction_sets()[0]) return;
  Context numa(machine.instruction_set, 4, {{0, {}}, {0, {}}, {1, {}}, {1, {}}});
  // The nodes divide four strips evenly, and not three. 200 rows are two blocks.
  for (const auto& [rows, width] : {std::pair{1, 128}, {5, 96}, {200, 128}}) {
    begin_case(std::to_string(rows) + " rows");
    const std::vector<Table> got = products_on(numa, rows, width), wanted = products_on(machine.serial, rows, width);
    expect(has_same_bits(got[0], wanted[0]), "a fused product keeps its bits");
    expect(has_same_bits(got[1], wanted[1]), "the experts keep their bits");
  }
}

TEST(products_of_no_rows) {
  for (const Table& result : products_on(machine.parallel, 0, 32)) expect(result.rows == 0, "the result is empty");
}

}  // namespace
}  // namespace octavo::tests
