// Makes the inputs of ops, runs them, and compares their results.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "runtime/op.h"
#include "tests/harness.h"

namespace octavo::tests {

using Numbers = std::vector<double>;
using Integers = std::vector<int32_t>;

// The same numbers with every compiler, which the standard distributions do not promise.
class Random {
 public:
  uint32_t bits() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return uint32_t(state_ >> 32);
  }
  int below(int limit) { return int(uint64_t(bits()) * limit >> 32); }
  double fraction() { return bits() * 0x1p-32; }
  std::vector<float> floats(size_t count, double limit = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = float((2 * fraction() - 1) * limit);
    return values;
  }
  Integers permutation(int count) {
    Integers order(count);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < count; ++i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

 private:
  uint64_t state_ = 1;
};

struct Table {
  int rows, width;
  std::vector<float> values;

  float* row(int index) { return values.data() + size_t(index) * width; }
  const float* row(int index) const { return values.data() + size_t(index) * width; }
  Numbers numbers(int index) const { return Numbers(row(index), row(index + 1)); }
  Table slice(int first, int count) const { return {count, width, {row(first), row(first + count)}}; }
};

inline Table random_table(Random& random, int rows, int width, double limit = 1) {
  return {rows, width, random.floats(size_t(rows) * width, limit)};
}
inline Table filled_table(int rows, int width, float value) {
  return {rows, width, std::vector<float>(size_t(rows) * width, value)};
}
inline Table table_of(const Buffer& buffer) {
  return {buffer.rows(), buffer.width(), {buffer.floats(), buffer.floats() + buffer.size()}};
}
inline void append(Numbers& whole, const Numbers& part) { whole.insert(whole.end(), part.begin(), part.end()); }

// A buffer that a table or a list converts to.
struct Input : Buffer {
  Input(const Table& table) {
    std::copy(table.values.begin(), table.values.end(), resize_floats(table.rows, table.width));
  }
  Input(const Integers& list) { std::copy(list.begin(), list.end(), resize_integers(int(list.size()), 1)); }
};

// Working memory starts as NaN, so that a read of stale data shows.
inline std::vector<Table> run_for_all(Context& context, const Op& op, const std::vector<Input>& inputs) {
  context.shared_scratch.poison();
  context.low_rank_scratch.poison();
  for (Scratch& scratch : context.thread_scratch) scratch.poison();
  for (Buffer& buffer : context.op_buffers) buffer.poison();
  std::vector<Buffer> outputs(op.output_count);
  Inputs sources;
  Outputs targets;
  for (const Input& input : inputs) sources.push_back(&input);
  for (Buffer& output : outputs) targets.push_back(&output);
  op.run(context, sources, targets);
  std::vector<Table> results;
  for (const Buffer& output : outputs) results.push_back(table_of(output));
  return results;
}
inline Table run(Context& context, const Op& op, const std::vector<Input>& inputs) {
  return run_for_all(context, op, inputs)[0];
}

// The tolerance is a fraction of the largest wanted magnitude in each row.
inline void expect_near(const Table& got, const Numbers& wanted, double tolerance) {
  expect(!wanted.empty() && got.values.size() == wanted.size(), "the result has the right size");
  for (int row = 0; row < got.rows; ++row) {
    const double* numbers = wanted.data() + size_t(row) * got.width;
    double largest = 0;
    for (int i = 0; i < got.width; ++i) largest = std::max(largest, std::abs(numbers[i]));
    for (int i = 0; i < got.width; ++i) {
      if (std::abs(got.row(row)[i] - numbers[i]) <= tolerance * largest) continue;
      char message[100];
      std::snprintf(message, sizeof message, "[%d, %d] is %.9g, and not %.9g", row, i, got.row(row)[i], numbers[i]);
      throw std::runtime_error(message);
    }
  }
}
inline void expect_exact(const Table& got, const Numbers& wanted) { expect_near(got, wanted, 0); }

inline bool has_same_bits(const Table& left, const Table& right) {
  return left.rows == right.rows && left.width == right.width &&
         std::memcmp(left.values.data(), right.values.data(), left.values.size() * sizeof(float)) == 0;
}

// Runs an op that treats each row by itself, and checks that a row's bits depend on neither the thread count nor
// its batch. The batches have every size up to past the largest tile.
inline Table run_in_every_batch(Machine& machine, const Op& op, const std::vector<Table>& tables) {
  const Table whole = run(machine.serial, op, {tables.begin(), tables.end()});
  expect(has_same_bits(run(machine.parallel, op, {tables.begin(), tables.end()}), whole), "threads change no bit");
  for (int count = 1; count < std::min(whole.rows, 18); ++count) {
    const int first = count * 5 % (whole.rows - count + 1);
    std::vector<Input> batch;
    for (const Table& table : tables) batch.push_back(table.slice(first, count));
    expect(has_same_bits(run(count % 2 ? machine.serial : machine.parallel, op, batch), whole.slice(first, count)),
           "the batch changes no bit");
  }
  return whole;
}

}  // namespace octavo::tests
