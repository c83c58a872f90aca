#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace octavo {

// What jobs would take on more threads than the machine has, from the times of their tasks on one.
struct Simulation {
  Simulation(int thread_count, double bandwidth) : thread_count(thread_count), bandwidth(bandwidth) {}

  // Calls run(task) for each task, and adds the job.
  void time_job(int count, double bytes, const std::function<void(int)>& run);
  // Each task goes to the first thread that is free. The job reads `bytes` from memory.
  void add_job(const std::vector<double>& task_seconds, double bytes);

  int thread_count;
  // In bytes a second, for all threads together.
  double bandwidth;

  // Sums over the jobs of several tasks. A job of one is serial work.
  int64_t jobs = 0, tasks = 0;
  // Those with fewer tasks than threads.
  int64_t narrow_jobs = 0;
  double bytes_read = 0;
  // What they took here, with the timing and this arithmetic.
  double spent_seconds = 0;
  // What they would take if memory kept up, and what they would take at `bandwidth`.
  double computing_seconds = 0, seconds = 0;
};

}  // namespace octavo
