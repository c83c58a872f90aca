// A job costs each thread O(log n) cache lines that others write:
// - The caller announces it in one word for each tier of threads that takes part.
// - Nobody hands out the runs. Each follows from that word, and its first claim marks it with the job's epoch.
// - A thread that has finished its run looks at those 1, 2, 4, ... places further on.
// - Finished tasks are added up in a tree.
#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "runtime/check.h"
#include "runtime/spin.h"

namespace octavo {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the Python between two steps, and short enough that an idle server uses no CPU.
constexpr std::chrono::microseconds kSpinTime{1000};
// A counter of the tree has 8 children, so 64 threads need two levels.
constexpr int kFanInBits = 3;
// Claims are counted in 16 bits. In a larger job, each takes several tasks.
constexpr int kMostClaims = 0xffff;
// A thread claims this fraction of what is left in a run. Each claim waits for the thread's stores, and a thief's
// starts a new stream from memory, so claims should be few. But a core a third as fast must not be the last to end.
constexpr int kShares = 8;
// For all threads together. Their caches must hold it until it is used.
constexpr size_t kIdlePrefetchBytes = 16 << 20;
// No job has this word, since it has no claims.
constexpr uint64_t kStop = uint64_t{1} << 32;
// In jobs: how often the caller looks where it runs, and how old a run's epoch may grow.
constexpr uint32_t kMovePeriod = 1 << 8, kRenewalPeriod = 1 << 12;

}  // namespace

// All that a thread needs to claim tasks. It fits one word, so a late worker cannot see parts of two jobs.
//
// The job's members are every 2^tier-th thread: the fewest that leave no task without a thread of its own. So a job
// of few tasks does not disturb the others, and is still spread over all caches and nodes.
class ThreadPool::Job {
 public:
  Job(uint32_t epoch, int claims, int thread_count) : epoch(epoch), claims(claims), members(thread_count) {
    for (; members > 1 && ceil_div(members, 2) >= claims; ++tier) members = ceil_div(members, 2);
  }
  Job(uint64_t word, int thread_count) : Job(uint32_t(word >> 32), int(uint32_t(word)), thread_count) {}

  uint64_t word() const { return uint64_t{epoch} << 32 | uint32_t(claims); }
  // Where a member's run starts. It is rounded up, since the caller is the first to begin.
  int border(int member) const { return int((int64_t{claims} * std::min(member, members) + members - 1) / members); }

  const uint32_t epoch;
  const int claims;
  int members, tier = 0;
};

// From the high bits down: an epoch in 32, and the claims from the back and from the front in 16 each.
struct alignas(kApart) ThreadPool::Run {
  // The places [first, end) of a run.
  struct Stretch {
    int first, end;
  };

  // Takes a share of what is left, which is empty when nothing is. A job ends only when each of its runs is claimed in
  // full, so whoever still tries to work on it finds that, or a later epoch.
  //
  // `seen` is the state as this thread last knew it. Claims only add up, so the last one needs no second look.
  Stretch claim(uint64_t& seen, uint32_t epoch, int length, bool from_front) {
    for (;;) {
      const int32_t age = int32_t(epoch - uint32_t(seen >> 32));
      const uint64_t current = age == 0 ? seen : uint64_t{epoch} << 32;
      const int front = int(current & 0xffff), back = int(current >> 16 & 0xffff);
      if (age < 0 || front + back >= length) return {0, 0};
      const int count = ceil_div(length - front - back, kShares);
      const uint64_t next = current + (uint64_t(count) << (from_front ? 0 : 16));
      if (state.compare_exchange_weak(seen, next, std::memory_order_relaxed)) {
        seen = next;
        const int first = from_front ? front : length - back - count;
        return {first, first + count};
      }
    }
  }

  std::atomic<uint64_t> state{0};
};

// Tier k is the threads whose numbers end in k zero bits. The last tier is the caller alone.
struct alignas(kApart) ThreadPool::Tier {
  void announce(uint64_t word) {
    job = word;
    if (sleepers == 0) return;
    // A sleeper that has missed the word holds the mutex until it waits.
    mutex.lock();
    mutex.unlock();
    wake.notify_all();
  }

  uint64_t wait_for_other_than(uint64_t seen, IdlePrefetch& prefetch) {
    const auto has_job = [&] { return job != seen; };
    prefetch.fetch_until(has_job);
    if (spin(has_job)) return job;
    const auto deadline = Clock::now() + kSpinTime;
    while (!spin(has_job)) {
      if (Clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(mutex);
      ++sleepers;
      wake.wait(lock, has_job);
      --sleepers;
    }
    return job;
  }

  std::atomic<uint64_t> job{0};
  // A job cannot end while a claimed task is unfinished, so this may be read after any claim.
  Work work{};

  alignas(kApart) std::atomic<int> sleepers{0};
  std::mutex mutex;
  std::condition_variable wake;
};

struct alignas(kApart) ThreadPool::Counter {
  std::atomic<uint32_t> finished{0};
};

ThreadPool::ThreadPool(int thread_count, std::vector<Place> places)
    : thread_count_(thread_count), places_(std::move(places)) {
  require(thread_count >= 1, "a pool needs at least one thread");
  require(places_.empty() || int(places_.size()) == thread_count, "each thread needs a place");
  while ((thread_count - 1) >> (tier_count_ - 1) > 0) ++tier_count_;
  runs_ = std::make_unique<Run[]>(thread_count);
  tiers_ = std::make_unique<Tier[]>(tier_count_);
  idle_prefetches_.assign(thread_count, IdlePrefetch(kIdlePrefetchBytes / thread_count));
  counters_ = std::make_unique<Counter[]>(thread_count);
  renew_runs();
  if (!places_.empty()) move_this_thread(places_[0].processors);
  try {
    for (int thread = 1; thread < thread_count; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  for (int tier = 0; tier < tier_count_; ++tier) tiers_[tier].announce(kStop);
  for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::owner_of(int task, int count) const {
  const Job job(0, std::min(count, kMostClaims), thread_count_);
  return int(int64_t{task} * job.members / count) << job.tier;
}

std::optional<Simulation> ThreadPool::simulate(std::optional<Simulation> simulation) {
  require(!simulation || (simulation->thread_count >= 1 && simulation->bandwidth > 0),
          "a simulation needs threads and bandwidth");
  return std::exchange(simulation_, simulation);
}

// A run that no job has used for 2^31 epochs would seem to be from the future.
void ThreadPool::renew_runs() {
  for (int thread = 0; thread < thread_count_; ++thread) {
    runs_[thread].state.store(uint64_t{epoch_} << 32, std::memory_order_relaxed);
  }
}

void ThreadPool::run(const Work& work) {
  const size_t bytes = std::exchange(next_bytes_, 0);
  if (simulation_) {
    return simulation_->time_job(work.count, double(bytes), [&](int task) {
      work.call(work.body, task, 0);
      advance();
    });
  }
  if (++epoch_ % kRenewalPeriod == 0) renew_runs();
  if (epoch_ % kMovePeriod == 0 && !places_.empty()) move_this_thread(places_[0].processors);

  const Job job(epoch_, std::min(work.count, kMostClaims), thread_count_);
  Tier& own = tiers_[tier_count_ - 1];
  own.work = work;
  // Fetches the line while the job is announced, and not after that.
  runs_[0].state.store(uint64_t{epoch_} << 32, std::memory_order_relaxed);
  own.job.store(job.word(), std::memory_order_relaxed);
  for (int tier = job.tier; tier < tier_count_ - 1; ++tier) {
    tiers_[tier].work = work;
    tiers_[tier].announce(job.word());
  }
  take_part(job, own, 0);

  finished_ += job.claims;
  const auto is_done = [&] { return counters_[0].finished.load(std::memory_order_acquire) == finished_; };
  idle_prefetches_[0].fetch_until(is_done);
  if (spin(is_done)) return;
  // A worker and all who would steal from it may have lost their cores.
  for (int member = 1; member < job.members && !is_done(); ++member) drain(job, own, member, 0);
  while (!spin(is_done)) {
  }
}

void ThreadPool::take_part(const Job& job, const Tier& tier, int thread) {
  const int own = thread >> job.tier;
  // With no task of its own, it would only race the others for theirs.
  if (job.border(own) == job.border(own + 1)) return;
  drain(job, tier, own, thread);
  for (int distance = 1; distance < job.members; distance *= 2) {
    if (tier.job.load(std::memory_order_relaxed) != job.word()) return;
    // Long runs and slow cores have neighbours like them, so it goes on for as long as it finds tasks.
    for (int offset = distance; offset < std::min(2 * distance, job.members); ++offset) {
      if (!drain(job, tier, (own + offset) % job.members, thread)) break;
    }
  }
}

// Runs what is left of a member's run, and returns whether there was any.
bool ThreadPool::drain(const Job& job, const Tier& tier, int member, int thread) {
  const int owner = member << job.tier, first = job.border(member), length = job.border(member + 1) - first;
  if (length == 0) return false;
  Run& run = runs_[owner];
  // The owner guesses, since a failed exchange fetches the line once, and a load before it would fetch it twice.
  uint64_t seen = owner == thread ? uint64_t{job.epoch} << 32 : run.state.load(std::memory_order_relaxed);
  uint32_t finished = 0;
  for (;;) {
    const Run::Stretch claimed = run.claim(seen, job.epoch, length, owner == thread);
    if (claimed.first == claimed.end) break;
    finished += claimed.end - claimed.first;
    const Work& work = tier.work;
    int task = first + claimed.first, end = first + claimed.end;
    if (work.count > job.claims) {
      task = int(int64_t{task} * work.count / job.claims);
      end = int(int64_t{end} * work.count / job.claims);
    }
    for (; task < end; ++task) {
      work.call(work.body, task, thread);
      if (thread == 0) advance();
    }
  }
  if (thread == 0 && job.members <= 1 << kFanInBits) {
    // The tree is only its root, for which the caller itself waits.
    finished_ -= finished;
  } else if (finished > 0) {
    report(job, member, finished);
  }
  return finished > 0;
}

// Whoever fills a counter empties it for the next job, and carries its sum up. The root only ever rises.
void ThreadPool::report(const Job& job, int member, uint32_t finished) {
  Counter* level = &counters_[1];
  for (int bits = kFanInBits; (job.members - 1) >> bits > 0; bits += kFanInBits) {
    const int index = member >> bits;
    const uint32_t total = job.border((index + 1) << bits) - job.border(index << bits);
    if (level[index].finished.fetch_add(finished, std::memory_order_acq_rel) + finished < total) return;
    level[index].finished.store(0, std::memory_order_relaxed);
    finished = total;
    level += ((job.members - 1) >> bits) + 1;
  }
  counters_[0].finished.fetch_add(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  if (!places_.empty()) bind_this_thread(places_[thread].processors);
  int zero_bits = 0;
  while ((thread >> zero_bits & 1) == 0) ++zero_bits;
  Tier& tier = tiers_[zero_bits];
  for (uint64_t word = 0; (word = tier.wait_for_other_than(word, idle_prefetches_[thread])) != kStop;) {
    take_part(Job(word, thread_count_), tier, thread);
  }
}

}  // namespace octavo
