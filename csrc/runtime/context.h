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
#include "runtime/panel_memory.h"
#include "runtime/thread_pool.h"
#include "runtime/workload.h"

namespace octavo {

// What one engine's ops share. It runs one op at a time.
struct Context {
  Context(const std::string& instruction_set, int thread_count, const std::vector<Place>& places = {})
      : kernels(kernels_for(instruction_set)),
        pool(thread_count, places),
        panels(places),
        thread_scratch(thread_count) {}

  // Gives each thread `count` floats of its own, to be read with `floats_of`.
  void reserve_for_threads(size_t count) {
    if (count <= reserved_floats_ && !kFencesMemory) return;
    for (Scratch& scratch : thread_scratch) scratch.reserve<float>(count);
    reserved_floats_ = count;
  }
  float* floats_of(int thread) const { return thread_scratch[thread].data<float>(); }

  // Counts the work of the next job.
  void will_do(const Workload& work) {
    workload += work;
    pool.will_read(size_t(work.bytes));
  }

  void release_scratch() {
    shared_scratch = low_rank_scratch = {};
    std::fill(thread_scratch.begin(), thread_scratch.end(), Scratch{});
    reserved_floats_ = 0;
    op_buffers = {};
    spare_pages = std::make_shared<SparePages>();
  }

  // Calls body(first, end, thread) for stretches of rows that are large enough to be worth another thread. A unit of
  // work is about one float's load, arithmetic and store.
  template <typename Body>
  void for_each_stretch(int rows, int work_per_row, const Body& body) {
    constexpr int kWorkPerJoin = 8192, kLeastWork = 2048;
    const auto rows_for = [&](int work) { return ceil_div(work, std::max(work_per_row, 1)); };
    int step = rows_for(kWorkPerJoin);
    // Once the join is paid for, smaller tasks are worth giving to threads that would have none.
    if (rows > step) step = std::clamp(ceil_div(rows, pool.thread_count()), rows_for(kLeastWork), step);
    pool.for_each(ceil_div(rows, step),
                  [&](int task, int thread) { body(task * step, std::min(rows, (task + 1) * step), thread); });
  }

  // Calls body(row) for each row.
  template <typename Body>
  void for_each_row(int rows, int work_per_row, const Body& body) {
    for_each_stretch(rows, work_per_row, [&](int first, int end, int) {
      for (int row = first; row < end; ++row) body(size_t(row));
    });
  }

  // Calls body(first, count) for pieces of `size` floats that do not depend on each other.
  template <typename Body>
  void for_each_piece(size_t size, const Body& body) {
    constexpr size_t kUnit = 256;
    for_each_stretch(int((size + kUnit - 1) / kUnit), kUnit, [&](int first, int end, int) {
      body(first * kUnit, int(std::min(size, end * kUnit) - first * kUnit));
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  WeightArenas panels;
  Scratch shared_scratch, low_rank_scratch;
  std::vector<Scratch> thread_scratch;
  // For an op that is made of other ops.
  std::array<Buffer, 5> op_buffers;
  // For the results of ops that run outside a tape.
  std::shared_ptr<SparePages> spare_pages = std::make_shared<SparePages>();
  OpClock clock;
  Workload workload;
  std::mutex in_use;

 private:
  size_t reserved_floats_ = 0;
};

}  // namespace octavo
