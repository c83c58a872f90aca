#include "ops/convolution.h"
#include "ops/delta_rule.h"
#include "tests/formulas.h"

namespace octavo::tests {
namespace {

constexpr int kMaxDrafts = 3;

// The rows of all the tables in these ranges, as one step.
Table run_chunks(Context& context, const Op& op, const std::vector<Table>& tables,
                 const std::vector<std::pair<int, int>>& ranges, const Integers& uses) {
  std::vector<Input> inputs;
  for (const Table& table : tables) {
    Table joined{0, table.width, {}};
    for (const auto& [first, end] : ranges) {
      joined.values.insert(joined.values.end(), table.row(first), table.row(end));
      joined.rows += end - first;
    }
    inputs.push_back(joined);
  }
  Integers starts{0};
  for (const auto& [first, end] : ranges) starts.push_back(starts.back() + end - first);
  inputs.push_back(starts);
  inputs.push_back(uses);
  return run(context, op, inputs);
}

// Gives the outputs of one whole sequence, and checks that other ways through it give their bits.
Table run_every_way(Machine& machine, StateSlots& slots, const Op& op, const std::vector<Table>& tables) {
  const int count = tables[0].rows;
  slots.allocate(3);
  const Table whole = run_chunks(machine.serial, op, tables, {{0, count}}, {-1, 2, 0, 0});
  const auto step = [&](int first, int end, const Integers& use) {
    const Table output = run_chunks(machine.parallel, op, tables, {{first, end}}, use);
    expect(has_same_bits(output, whole.slice(first, end - first)), "chunks, threads and drafts change no bit");
  };
  step(0, 2, {-1, 2, 0, 2});
  step(1, 5, {2, 2, 1, 3});
  step(2, 3, {2, 1, 0, 0});
  step(3, 7, {1, 1, 0, 3});
  step(7, 8, {1, 0, 3, 1});

  // Slot 0 is a snapshot after 7 tokens and a draft. The second sequence is padding.
  const Table batch =
      run_chunks(machine.parallel, op, tables, {{8, count}, {0, 1}, {7, 8}}, {0, 1, 1, 2, -1, -1, 0, 0, 0, 2, 0, 0});
  expect(has_same_bits(batch.slice(0, count - 8), whole.slice(8, count - 8)) &&
             has_same_bits(batch.slice(count - 7, 1), whole.slice(7, 1)),
         "the batch changes no bit");
  expect(has_same_bits(batch.slice(count - 8, 1), filled_table(1, whole.width, 0)), "padding gets zeros");
  step(count - 1, count, {1, 1, 1, 0});

  for (const Integers& use : {Integers{3, 0, 0, 0}, {0, 3, 0, 0}, {0, 0, 2, 0}, {0, 0, 0, kMaxDrafts + 1}}) {
    expect(is_refused([&] { step(0, 5, use); }), "a bad use is refused");
  }
  return whole;
}

TEST(convolution) {
  struct Case {
    int channels, width, tokens;
  };
  Random random;
  // Several tasks of channels, and several of tokens.
  for (const Case& shape : {Case{515, 4, 11}, Case{19, 3, 75}}) {
    const int channels = shape.channels, width = shape.width;
    begin_case("width " + std::to_string(width));
    const std::vector<float> weights = random.floats(channels * width), bias = random.floats(width == 3 ? channels : 0);
    const Table input = random_table(random, shape.tokens, channels, 2);
    Numbers wanted;
    for (int token = 0; token < input.rows; ++token) {
      for (int channel = 0; channel < channels; ++channel) {
        double sum = bias.empty() ? 0 : bias[channel];
        for (int back = 0; back < width && back <= token; ++back) {
          sum += double(input.row(token - back)[channel]) * weights[(channel + 1) * width - 1 - back];
        }
        wanted.push_back(activated(sum, Activation::kSilu));
      }
    }
    const auto slots = std::make_shared<StateSlots>(4 * channels * (width - 1 + kMaxDrafts), kMaxDrafts);
    const auto op = make_convolution(slots, channels, width, weights, bias, Activation::kSilu);
    expect_near(run_every_way(machine, *slots, *op, {input}), wanted, 1e-6);
  }
}

Numbers unit_vector(const float* values, int size) {
  Numbers unit(values, values + size);
  const double length = std::sqrt(std::inner_product(unit.begin(), unit.end(), unit.begin(), 1e-6));
  for (double& value : unit) value /= length;
  return unit;
}

Numbers delta_rule_outputs(const DeltaRuleShape& shape, const std::vector<float>& rates, const std::vector<float>& bias,
                           const Table& qkv, const Table& gates) {
  const int heads = shape.value_heads, size = shape.key_size, key_width = shape.key_heads * size;
  // For each head and column of its state.
  std::vector<Numbers> columns(heads * shape.value_size, Numbers(size));
  Numbers outputs;
  for (int token = 0; token < qkv.rows; ++token) {
    for (int head = 0; head < heads; ++head) {
      const int key_head = shape.cycles_key_heads ? head % shape.key_heads : head / (heads / shape.key_heads);
      const Numbers query = unit_vector(qkv.row(token) + key_head * size, size);
      const Numbers key = unit_vector(qkv.row(token) + key_width + key_head * size, size);
      const double beta = activated(gates.row(token)[head], Activation::kSigmoid);
      const double decay = std::pow(1 + std::exp(double(gates.row(token)[heads + head]) + bias[head]), -rates[head]);
      for (int i = head * shape.value_size; i < (head + 1) * shape.value_size; ++i) {
        Numbers& state = columns[i];
        for (double& entry : state) entry *= decay;
        const double error =
            qkv.row(token)[2 * key_width + i] - std::inner_product(key.begin(), key.end(), state.begin(), 0.);
        for (int row = 0; row < size; ++row) state[row] += key[row] * beta * error;
        outputs.push_back(std::inner_product(query.begin(), query.end(), state.begin(), 0.) / std::sqrt(size));
      }
    }
  }
  return outputs;
}

TEST(delta_rule) {
  Random random;
  // Whole tiles and a narrow one, with an odd number of rows; and less than a vector.
  for (const DeltaRuleShape& shape : {DeltaRuleShape{1, 2, 9, 37, false}, {2, 4, 4, 3, false}, {2, 4, 2, 2, true}}) {
    begin_case("values of " + std::to_string(shape.value_size));
    const int heads = shape.value_heads, keys = shape.key_size, values = shape.value_size, tokens = kDeltaTokens + 3;
    std::vector<float> rates = random.floats(heads);
    for (float& rate : rates) rate *= rate;
    const std::vector<float> bias = random.floats(heads);
    const Table qkv = random_table(random, tokens, 2 * shape.key_heads * keys + heads * values, 2);
    const Table gates = random_table(random, tokens, 2 * heads, 3);
    const auto slots =
        std::make_shared<StateSlots>(4 * heads * (keys * values + kMaxDrafts * (keys + values + 2)), kMaxDrafts);
    const auto op = make_delta_rule(slots, shape, rates, bias);
    expect_near(run_every_way(machine, *slots, *op, {qkv, gates}), delta_rule_outputs(shape, rates, bias, qkv, gates),
                3e-6);
  }
}

}  // namespace
}  // namespace octavo::tests
