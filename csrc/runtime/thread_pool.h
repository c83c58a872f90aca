#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace octavo {

// Each thread starts on its own contiguous run of tasks, so that it streams through memory, and then
// steals from the end of the others'. The caller works too, and waits for tasks, never for threads: a
// worker that has lost its core costs only the task that it holds.
class ThreadPool {
 public:
  explicit ThreadPool(int thread_count);
  ~ThreadPool();

  int thread_count() const { return thread_count_; }

  // Rises with each task that the caller finishes, and stands still while it waits. Any thread may read it.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }
  // For the caller alone, so it needs no locked instruction.
  void advance() { progress_.store(progress() + 1, std::memory_order_relaxed); }

  // Calls body(task, thread) for each task in [0, count). The body must not throw.
  template <typename Body>
  void for_each(int count, const Body& body) {
    if (count <= 1 || thread_count_ == 1) {
      for (int task = 0; task < count; ++task) {
        body(task, 0);
        advance();
      }
      return;
    }
    run(count, &body,
        [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);
  // The next task in the low half, the end in the high half.
  struct alignas(64) Range {
    std::atomic<uint64_t> tasks{0};
  };

  void run(int count, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  const int thread_count_;
  std::unique_ptr<Range[]> ranges_;
  std::vector<std::thread> workers_;

  // A job cannot end while a claimed task is unfinished, so these may be read after any claim.
  alignas(64) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint64_t> epoch_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unfinished_{0};

  alignas(64) std::atomic<uint64_t> progress_{0};

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace octavo
