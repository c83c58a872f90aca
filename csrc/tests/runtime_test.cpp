#include <thread>

#include "ops/collectives.h"
#include "ops/elementwise.h"
#include "runtime/tape.h"
#include "tests/formulas.h"

namespace octavo::tests {
namespace {

TEST(an_instruction_set_that_cannot_run_is_refused) {
  const std::vector<std::string> usable = usable_instruction_sets();
  expect(usable.back() == "portable", "portable is the last resort");
  for (const char* name : {"avx512", "avx2", "neon", "other"}) {
    const bool is_usable = std::count(usable.begin(), usable.end(), name) == 1;
    expect(is_refused([&] { kernels_for(name); }) != is_usable, "only the usable ones are given out");
  }
}

TEST(a_tape_serves_every_batch_from_reused_slots) {
  Random random;
  const Norm norm{random.floats(50), {}, 1e-5f, false};
  Tape tape(2, 4);
  tape.append(make_norm(norm, true), {0, 1}, {2, 3});
  tape.append(make_add(), {2, 0}, {3});
  tape.append(make_soft_cap(2), {3}, {2});
  for (int rows : {3, 400, 1}) {
    const Table input = random_table(random, rows, 50), residual = random_table(random, rows, 50);
    Numbers wanted;
    for (int row = 0; row < rows; ++row) {
      Numbers values = input.numbers(row);
      for (int i = 0; i < 50; ++i) values[i] += residual.row(row)[i];
      values = normalized(values, norm);
      for (int i = 0; i < 50; ++i) wanted.push_back(2 * std::tanh((values[i] + input.row(row)[i]) / 2));
    }
    const Input first(input), second(residual);
    tape.poison();
    tape.run(machine.parallel, {&first, &second});
    expect_near(table_of(*tape.slot(2)), wanted, 5e-6);
    if (rows == 400) {
      tape.release_scratch();
      machine.parallel.release_scratch();
      expect(tape.slot(2)->size() == 0, "a released slot is empty");
    }
  }
  expect(is_refused([&] { tape.append(make_add(), {2, 3}, {3}); }), "an op cannot write its own input");
  expect(is_refused([&] { tape.append(make_add(), {2, 3}, {0}); }), "an op cannot write the caller's input");
  expect(is_refused([&] { tape.run(machine.serial, {}); }), "missing inputs are refused");
}

// Calls body(context, exchange) on a thread for each rank. A slot is smaller than the larger tables.
void run_ranks(const Machine& machine, int size, const std::function<void(Context&, const Exchange&)>& body) {
  const size_t bytes = size_t(size) * 40000;
  const Bytes memory = reserve_pages(bytes);
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      Context context(machine.instruction_set, 1 + rank % 2);
      body(context, Exchange(memory, bytes, rank, size));
    });
  }
  for (std::thread& rank : ranks) rank.join();
}

TEST(ranks_sum_in_order_and_join_their_columns) {
  Random random;
  for (int size : {1, 2, 3}) {
    std::vector<int> widths{70, 0, 33};
    widths.resize(size);
    for (int rows : {1, 190}) {
      begin_case(std::to_string(size) + " ranks, " + std::to_string(rows) + " rows");
      std::vector<Table> terms, parts;
      for (int width : widths) {
        terms.push_back(random_table(random, rows, 61));
        parts.push_back(random_table(random, rows, width));
      }
      Table sum = terms[0];
      for (int rank = 1; rank < size; ++rank) {
        for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += terms[rank].values[i];
      }
      Numbers joined;
      for (int row = 0; row < rows; ++row) {
        for (const Table& part : parts) append(joined, part.numbers(row));
      }

      std::vector<std::vector<Table>> sums(size), joins(size);
      run_ranks(machine, size, [&](Context& context, const Exchange& exchange) {
        const int rank = exchange.rank();
        for (int repeat = 0; repeat < 3; ++repeat) {
          sums[rank].push_back(run(context, *make_sum_over(exchange), {terms[rank]}));
          joins[rank].push_back(run(context, *make_join_columns(exchange, widths), {parts[rank]}));
        }
      });
      for (int rank = 0; rank < size; ++rank) {
        for (const Table& got : sums[rank]) expect(has_same_bits(got, sum), "the sum is in the order of the ranks");
        for (const Table& got : joins[rank]) expect_exact(got, joined);
      }
    }
  }
}

TEST(ranks_that_are_out_of_step_all_fail) {
  std::atomic<int> refusals{0};
  run_ranks(machine, 3, [&](Context& context, const Exchange& exchange) {
    const Table table = filled_table(exchange.rank() == 2 ? 0 : 2, 8, 1);
    refusals += is_refused([&] { run(context, *make_sum_over(exchange), {table}); });
  });
  expect(refusals == 3, "every rank notices");
}

}  // namespace
}  // namespace octavo::tests
