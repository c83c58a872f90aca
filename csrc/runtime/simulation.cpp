#include "runtime/simulation.h"

#include <algorithm>
#include <functional>

namespace octavo {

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
