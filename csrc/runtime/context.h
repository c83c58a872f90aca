#pragma once

#include <algorithm>
#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/check.h"
#include "runtime/instruction_set.h"
#include "runtime/memory.h"
#include "runtime/op_clock.h"
#include "runtime/thread_pool.h"

namespace octavo {

// What one engine's ops share. It runs one op at a time.
struct Context {
  Context(const std::string& instruction_set, int thread_count)
      : kernels(kernels_for(instruction_set)), pool(thread_count), thread_scratch(thread_count) {}

  // Gives each thread `count` floats of its own, to be read with `floats_of`.
  void reserve_for_threads(size_t count) {
    for (Scratch& scratch : thread_scratch) scratch.reserve<float>(count);
  }
  float* floats_of(int thread) const { return thread_scratch[thread].data<float>(); }

  void release_scratch() {
    shared_scratch = low_rank_scratch = {};
    std::fill(thread_scratch.begin(), thread_scratch.end(), Scratch{});
    op_buffers = {};
    spare_pages = std::make_shared<SparePages>();
  }

  // Calls body(row) for each row, in tasks that are large enough to be worth another thread.
  template <typename Body>
  void for_each_row(int rows, int work_per_row, const Body& body) {
    constexpr int kWorkPerTask = 8192;
    const int rows_per_task = ceil_div(kWorkPerTask, std::max(work_per_row, 1));
    pool.for_each(ceil_div(rows, rows_per_task), [&](int task, int) {
      const int end = std::min(rows, (task + 1) * rows_per_task);
      for (int row = task * rows_per_task; row < end; ++row) body(size_t(row));
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Arena weights;
  Scratch shared_scratch, low_rank_scratch;
  std::vector<Scratch> thread_scratch;
  // For an op that is made of other ops.
  std::array<Buffer, 5> op_buffers;
  // For the results of ops that run outside a tape.
  std::shared_ptr<SparePages> spare_pages = std::make_shared<SparePages>();
  OpClock clock;
  std::mutex in_use;
};

}  // namespace octavo
