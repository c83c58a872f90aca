#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/idle_prefetch.h"
#include "runtime/placement.h"
#include "runtime/simulation.h"

namespace octavo {

// Keeps what different threads write apart. Many CPUs fetch cache lines in pairs.
constexpr size_t kApart = 128;

// Each thread starts on its own contiguous run of tasks, so that it streams through memory, and then
// steals from the end of a few others'. The caller works too, and waits for tasks, never for threads: a
// worker that has lost its core costs only the tasks that it holds.
//
// The runs are even and in the order of the threads, so a task that is a third of the way through any job
// belongs to a thread that is about a third of the way through the pool.
class ThreadPool {
 public:
  // There is a place for each thread, or none. The caller is thread 0.
  explicit ThreadPool(int thread_count, std::vector<Place> places = {});
  ~ThreadPool();

  // How many threads an op should cut its work for.
  int thread_count() const { return simulation_ ? simulation_->thread_count : thread_count_; }
  // The thread that starts with this task in its run.
  int owner_of(int task, int count) const;

  // Rises with each task that the caller finishes, and stands still while it waits. Any thread may read it.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }
  // For the caller alone, so it needs no locked instruction.
  void advance() { progress_.store(progress() + 1, std::memory_order_relaxed); }

  // Calls body(task, thread) for each task in [0, count). The body must not throw.
  template <typename Body>
  void for_each(int count, const Body& body) {
    if (count <= 1 || (thread_count_ == 1 && !simulation_)) {
      for (int task = 0; task < count; ++task) {
        body(task, 0);
        advance();
      }
      next_bytes_ = 0;
      return;
    }
    run({&body, [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); },
         count});
  }

  // While there is a simulation, the caller runs and times every task. Returns the one that this replaces.
  std::optional<Simulation> simulate(std::optional<Simulation> simulation);
  // Tells a simulation that the next job streams this much from memory.
  void will_read(size_t bytes) { next_bytes_ += bytes; }

  // For that thread alone.
  IdlePrefetch& idle_prefetch(int thread) { return idle_prefetches_[thread]; }

 private:
  struct Work {
    const void* body;
    void (*call)(const void* body, int task, int thread);
    int count;
  };
  class Job;
  struct Run;
  struct Tier;
  struct Counter;

  void run(const Work& work);
  void renew_runs();
  void take_part(const Job& job, const Tier& tier, int thread);
  bool drain(const Job& job, const Tier& tier, int member, int thread);
  void report(const Job& job, int member, uint32_t finished);
  void serve(int thread);
  void stop();

  const int thread_count_;
  const std::vector<Place> places_;
  std::unique_ptr<Run[]> runs_;
  std::unique_ptr<Tier[]> tiers_;
  std::vector<IdlePrefetch> idle_prefetches_;
  // The root of a tree, and then its levels from the leaves up.
  std::unique_ptr<Counter[]> counters_;
  int tier_count_ = 1;
  std::vector<std::thread> workers_;

  // Only the caller writes these.
  alignas(kApart) std::atomic<uint64_t> progress_{0};
  // It soon wraps around, so that every test sees that.
  uint32_t epoch_ = uint32_t(-100);
  uint32_t finished_ = 0;
  size_t next_bytes_ = 0;
  alignas(kApart) std::optional<Simulation> simulation_;
};

}  // namespace octavo
