#include "runtime/simulation.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <utility>

namespace octavo {
namespace {

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Rises while this thread is not running, where the system can tell.
double seconds_off_core() {
#if defined(CLOCK_THREAD_CPUTIME_ID) && !defined(_WIN32)
  timespec used;
  if (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used) == 0) return now() - used.tv_sec - used.tv_nsec / 1e9;
#endif
  return 0;
}

}  // namespace

void Simulation::time_job(int count, double bytes, const std::function<void(int)>& run) {
  // One preempted task would make a job on many threads look many times as long. Asking takes a system call, so only
  // the long tasks do.
  constexpr double kLongSeconds = 20e-6;
  const double start = now();
  std::vector<double> task_seconds(count);
  double off_core = seconds_off_core(), last = now();
  for (int task = 0; task < count; ++task) {
    run(task);
    const double before = std::exchange(last, now());
    task_seconds[task] = last - before;
    if (task_seconds[task] < kLongSeconds) continue;
    const double earlier = std::exchange(off_core, seconds_off_core());
    task_seconds[task] -= std::clamp(off_core - earlier, 0., task_seconds[task]);
    last = now();
  }
  add_job(task_seconds, bytes);
  spent_seconds += now() - start;
}

void Simulation::add_job(const std::vector<double>& task_seconds, double bytes) {
  // A heap of the times at which the threads are free, with the earliest on top.
  std::vector<double> free_at(std::min(size_t(thread_count), task_seconds.size()));
  double end = 0;
  for (double duration : task_seconds) {
    std::pop_heap(free_at.begin(), free_at.end(), std::greater<double>());
    end = std::max(end, free_at.back() += duration);
    std::push_heap(free_at.begin(), free_at.end(), std::greater<double>());
  }
  ++jobs;
  tasks += int64_t(task_seconds.size());
  narrow_jobs += int(task_seconds.size()) < thread_count;
  bytes_read += bytes;
  computing_seconds += end;
  seconds += std::max(end, bytes / bandwidth);
}

}  // namespace octavo
