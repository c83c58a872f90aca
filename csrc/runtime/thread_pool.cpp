#include "runtime/thread_pool.h"

#include <chrono>

#include "runtime/check.h"
#include "runtime/spin.h"

namespace octavo {
namespace {

// Longer than the Python between two steps, and short enough that an idle server uses no CPU.
constexpr std::chrono::microseconds kSpinTime{1000};

// Returns a task, or -1 when the range is empty.
int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return int(from_front ? next : end - 1);
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int thread_count) : thread_count_(thread_count) {
  require(thread_count >= 1, "a pool needs at least one thread");
  ranges_ = std::make_unique<Range[]>(thread_count);
  try {
    for (int thread = 1; thread < thread_count; ++thread) workers_.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++epoch_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < thread_count_; ++thread) {
    const uint64_t begin = uint64_t(count) * thread / thread_count_;
    const uint64_t end = uint64_t(count) * (thread + 1) / thread_count_;
    ranges_[thread].tasks.store(end << 32 | begin, std::memory_order_release);
  }
  ++epoch_;
  if (sleepers_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < thread_count_; ++offset) {
    std::atomic<uint64_t>& range = ranges_[(thread + offset) % thread_count_].tasks;
    for (int task; (task = claim(range, offset == 0)) >= 0; ++finished) {
      call_(body_, task, thread);
      if (thread == 0) advance();
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  uint64_t seen = 0;
  const auto has_job = [&] { return epoch_ != seen; };
  for (;;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin(has_job)) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_job);
      --sleepers_;
    }
    seen = epoch_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace octavo
