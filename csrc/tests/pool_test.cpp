#include <chrono>
#include <set>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "tests/formulas.h"

namespace octavo::tests {
namespace {

// The pool does not depend on the instruction set.
#define POOL_TEST(name)                                       \
  void pool_##name();                                         \
  TEST(name) {                                                \
    if (machine.instruction_set == "portable") pool_##name(); \
  }                                                           \
  void pool_##name()

// The counters are plain, so that ThreadSanitizer sees whether the pool orders the writes to them.
void expect_each_task_once(ThreadPool& pool, int count, bool yields) {
  Integers by_task(count), by_thread(pool.thread_count());
  pool.for_each(count, [&](int task, int thread) {
    // Gives the other threads a turn, however few the cores.
    if (yields && task % 16 == 0) std::this_thread::yield();
    ++by_task[task];
    ++by_thread[thread];
  });
  expect(by_task == Integers(count, 1), "each task runs once");
  expect(std::accumulate(by_thread.begin(), by_thread.end(), 0) == count, "no two threads share a number");
}

POOL_TEST(the_pool_runs_each_task_once) {
  Random random;
  // Up to three levels of counters. With more threads than cores, many workers come late to a job that is over.
  for (int threads : {1, 2, 5, 9, 67, 128}) {
    begin_case(std::to_string(threads) + " threads");
    ThreadPool pool(threads);
    for (int job = 0; job < (threads == 5 ? 6000 : 300); ++job) {
      // Lets the workers fall asleep.
      if (job == 50 || job == 250) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      expect_each_task_once(pool, random.below(job % 2 ? 8 : 300), job < 300 && job % 10 == 0);
    }
    expect_each_task_once(pool, 150001, false);
  }
}

// Holds each thread in its first task until `count` threads have one, so that nobody steals before that.
Integers first_tasks(ThreadPool& pool, int count) {
  Integers first(pool.thread_count(), -1);
  std::atomic<int> started{0};
  pool.for_each(count, [&](int task, int thread) {
    if (first[thread] >= 0) return;
    first[thread] = task;
    for (++started; started < std::min(count, pool.thread_count());) std::this_thread::yield();
  });
  return first;
}

POOL_TEST(each_thread_starts_on_its_own_run) {
  ThreadPool pool(12);
  expect(first_tasks(pool, 30) == Integers{0, 3, 5, 8, 10, 13, 15, 18, 20, 23, 25, 28}, "the runs are even");
  expect(first_tasks(pool, 3) == Integers{0, -1, -1, -1, 1, -1, -1, -1, 2, -1, -1, -1}, "few tasks are spread out");
  for (int count : {2, 5, 7, 12, 13, 100}) {
    const Integers first = first_tasks(pool, count);
    for (int thread = 0; thread < 12; ++thread) {
      if (first[thread] < 0) continue;
      expect(pool.owner_of(first[thread], count) == thread, "a run's owner is known");
      expect(first[thread] == 0 || pool.owner_of(first[thread] - 1, count) < thread, "it starts at the front");
    }
  }
}

POOL_TEST(stalled_workers_hold_up_only_their_tasks_in_hand) {
  for (int threads : {2, 20, 70}) {
    ThreadPool pool(threads);
    const int count = 5 * threads;
    // Every worker stalls in its first task, until all the tasks are taken.
    std::atomic<int> taken{0};
    pool.for_each(count, [&](int, int thread) {
      for (++taken; thread > 0 && taken < count;) std::this_thread::sleep_for(std::chrono::microseconds(200));
    });
    expect(pool.progress() > uint64_t(count - threads), "the caller ran all the rest");
  }
}

POOL_TEST(progress_shows_within_a_job) {
  for (int threads : {1, 3}) {
    ThreadPool pool(threads);
    // Each worker holds one task until the caller has been seen to finish five.
    pool.for_each(20, [&](int, int thread) {
      while (thread > 0 && pool.progress() < 5) std::this_thread::yield();
    });
    expect(pool.progress() >= 5 && pool.progress() <= 20, "the caller's tasks are counted");
  }
}

POOL_TEST(a_simulation_deals_tasks_to_free_threads) {
  Simulation simulation(3, 10);
  simulation.add_job({4, 1, 1, 1, 2, 3}, 20);
  simulation.add_job({1, 2}, 70);
  expect(simulation.jobs == 2 && simulation.tasks == 8 && simulation.narrow_jobs == 1, "jobs and tasks are counted");
  expect(simulation.computing_seconds == 5 + 2 && simulation.seconds == 5 + 7, "memory bounds the second job");

  ThreadPool pool(1);
  pool.simulate(Simulation(64, 1));
  expect(pool.thread_count() == 64, "ops cut their work for the simulated threads");
  for (int count : {1, 40}) {
    pool.will_read(100);
    expect_each_task_once(pool, count, false);
  }
  const Simulation counted = *pool.simulate(std::nullopt);
  expect(counted.jobs == 1 && counted.tasks == 40 && counted.bytes_read == 100, "one task is serial work");
  expect(pool.thread_count() == 1, "the simulation is over");
}

POOL_TEST(panels_lie_with_their_threads) {
  // Nodes that this machine may not have, which the system refuses.
  Context context("portable", 6, {{0, {}}, {0, {}}, {0, {}}, {1, {}}, {5, {}}, {5, {}}});
  const int part_of_thread[] = {0, 0, 0, 1, 2, 2};
  for (int count : {1, 2, 3, 7, 60}) {
    const PanelMemory memory = context.panels.allocate(context.pool, count, 192);
    for (int panel = 0; panel < count; ++panel) {
      expect(memory.part_of(panel) == part_of_thread[context.pool.owner_of(panel, count)], "it is on its node");
      expect(std::count(memory.start(panel), memory.start(panel) + 192, 0) == 192, "no two panels overlap");
      std::fill_n(memory.start(panel), 192, 1);
    }
    expect(memory.start(count) == memory.start(count - 1) + 192, "the last panel has an end");
  }
}

POOL_TEST(a_waiting_thread_fetches_what_came_next_the_last_time) {
  constexpr size_t kPiece = IdlePrefetch::kPieceBytes;
  const std::vector<uint8_t> memory(16 * kPiece);
  const auto at = [&](size_t piece) { return memory.data() + piece * kPiece; };
  const WeightStream streams[] = {{at(0), nullptr, 2 * kPiece}, {at(4), at(8), kPiece}, {at(12), nullptr, 3 * kPiece}};
  IdlePrefetch prefetch(6 * kPiece);
  using Pieces = std::vector<const uint8_t*>;
  const auto pieces_after = [&](size_t op) {
    prefetch.note(op, [&] { return streams[op]; });
    // A later task of the same op.
    prefetch.note(op, [&] { return WeightStream{at(15), nullptr, kPiece}; });
    Pieces pieces;
    for (WeightStream piece; (piece = prefetch.next_piece()).bytes > 0;) {
      pieces.push_back(piece.first);
      if (piece.second) pieces.push_back(piece.second);
    }
    return pieces;
  };
  for (size_t op : {0, 1, 2}) expect(pieces_after(op).empty(), "the first step has nothing to go by");
  expect(pieces_after(0) == Pieces{at(4), at(8), at(12), at(13), at(14), at(0)}, "it runs on up to its budget");
  expect(pieces_after(2) == Pieces{at(0), at(1), at(12), at(13), at(14), at(0)}, "it follows a new order");
}

#ifdef __linux__
std::set<int> affinity() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::set<int> processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &mask)) processors.insert(processor);
  }
  return processors;
}

POOL_TEST(workers_are_bound_within_the_affinity_and_the_caller_is_not) {
  const std::set<int> allowed = affinity();
  const int first = *allowed.begin(), last = *allowed.rbegin(), absent = last + 1;
  ThreadPool pool(3, {{-1, {sched_getcpu() == first ? last : first}}, {-1, {last, absent}}, {-1, {absent}}});
  std::vector<std::set<int>> seen(3);
  std::atomic<int> started{0};
  pool.for_each(3, [&](int, int thread) {
    seen[thread] = affinity();
    for (++started; started < 3;) std::this_thread::yield();
  });
  expect(seen == std::vector<std::set<int>>{allowed, {last}, allowed}, "only thread 1 is bound");
}
#endif

}  // namespace
}  // namespace octavo::tests
