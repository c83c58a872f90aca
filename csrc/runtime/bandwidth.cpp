#include "runtime/bandwidth.h"

#include <chrono>
#include <cstring>

#include "runtime/prefetch_line.h"

namespace octavo {
namespace {

constexpr size_t kTaskBytes = size_t{2} << 20;
constexpr size_t kFarthestAhead = 4096;

// Memory moves whole lines, so one word of each is enough. That needs no vectors, and keeps the most loads in flight.
template <size_t kStreams, size_t kAhead, bool kToFirstLevel = true>
uint64_t read_task(const uint8_t* data) {
  constexpr size_t kStreamBytes = kTaskBytes / kStreams;
  uint64_t sum = 0;
  for (size_t at = 0; at < kStreamBytes; at += kLineBytes) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      // Each stream starts at another place in its part, or they would all meet in one set of the cache.
      const uint8_t* line = data + stream * kStreamBytes + (at + stream * 17 * kLineBytes) % kStreamBytes;
      if constexpr (kAhead > 0) prefetch_line<kToFirstLevel>(line + kAhead);
      uint64_t word;
      std::memcpy(&word, line, sizeof word);
      sum += word;
    }
  }
  return sum;
}

// Which is fastest depends on the CPU's prefetchers, and on how many cores read.
constexpr uint64_t (*kWays[])(const uint8_t*) = {read_task<1, 0>,
                                                 read_task<1, 2048>,
                                                 read_task<1, kFarthestAhead>,
                                                 read_task<1, kFarthestAhead, false>,
                                                 read_task<2, 0>,
                                                 read_task<2, 2048>,
                                                 read_task<4, 0>,
                                                 read_task<4, 1024>,
                                                 read_task<4, 2048, false>,
                                                 read_task<8, 0>,
                                                 read_task<8, 512>};

}  // namespace

double read_bandwidth(Context& context, size_t bytes, double seconds) {
  using Clock = std::chrono::steady_clock;
  require(bytes >= kTaskBytes && bytes / kTaskBytes <= INT32_MAX, "the probe needs at least 2 MiB to read");
  const int tasks = int(bytes / kTaskBytes);
  const Bytes memory = reserve_pages(tasks * kTaskBytes + kFarthestAhead);
  // Pages that were never written would all be one page of zeros. Each lies on the node of the thread that reads it.
  context.pool.for_each(tasks, [&](int task, int) { std::memset(memory.get() + task * kTaskBytes, 1, kTaskBytes); });

  std::vector<uint64_t> sums(tasks);
  const auto since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  // For one pass, as the mean of those that fit in a way's share of the time.
  const auto seconds_of = [&](uint64_t (*read)(const uint8_t*)) {
    const Clock::time_point start = Clock::now();
    int passes = 0;
    do {
      context.pool.for_each(tasks, [&](int task, int) { sums[task] = read(memory.get() + task * kTaskBytes); });
      for (uint64_t sum : sums)
        require(sum == 0x0101010101010101u * (kTaskBytes / kLineBytes), "the probe missed a line");
      ++passes;
    } while (since(start) < seconds / (std::size(kWays) + 1));
    return since(start) / passes;
  };
  std::vector<double> times;
  for (const auto read : kWays) times.push_back(seconds_of(read));
  // The fastest is timed again. On a shared machine, the best of many times is a rate that nothing can sustain.
  return tasks * kTaskBytes / seconds_of(kWays[std::min_element(times.begin(), times.end()) - times.begin()]);
}

}  // namespace octavo
