#include "runtime/exchange.h"

#include <algorithm>
#include <chrono>

#include "runtime/check.h"
#include "runtime/spin.h"

namespace octavo {
namespace {

static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not reach across processes");

constexpr size_t kCacheLine = 64;
// Ranks in a step are seldom further apart than this. One that is still loading may be an hour behind.
constexpr std::chrono::nanoseconds kSpinTime = std::chrono::milliseconds{4};
constexpr std::chrono::nanoseconds kLongestSleep = std::chrono::milliseconds{20};

template <typename Done>
void wait_until(const Done& done) {
  if (done()) return;
  const auto start = std::chrono::steady_clock::now();
  while (!spin(done)) {
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
    // Nobody wakes a sleeper, so it sleeps for a small part of what it has lost already.
    if (waited > kSpinTime) std::this_thread::sleep_for(std::min(waited / 32, kLongestSleep));
  }
}

}  // namespace

Exchange::Exchange(Bytes memory, size_t bytes, int rank, int size)
    : memory_(std::move(memory)), rank_(rank), size_(size) {
  require(rank >= 0 && rank < size, "the rank is not in the group");
  require(reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine == 0, "shared memory must start on a cache line");
  require(bytes / size >= sizeof(Header) + 2 * kCacheLine, "the shared memory is too small for the group");
  slot_floats_ = (bytes / size - sizeof(Header)) / (2 * kCacheLine) * (kCacheLine / sizeof(float));
}

Exchange::Header& Exchange::header(int rank) const { return reinterpret_cast<Header*>(memory_.get())[rank]; }

uint64_t Exchange::next_round() const { return header(rank_).rounds_filled.load(std::memory_order_relaxed); }

float* Exchange::slot(uint64_t round, int rank) const {
  return reinterpret_cast<float*>(memory_.get() + size_ * sizeof(Header)) + (2 * rank + round % 2) * slot_floats_;
}

void Exchange::meet(uint64_t round, int rows, int width) const {
  const uint64_t shape = uint64_t(rows) << 32 | uint64_t(width);
  header(rank_).shapes[round % 2] = shape;
  header(rank_).rounds_filled.store(round + 1, std::memory_order_release);
  bool agree = true;
  for (int rank = 0; rank < size_; ++rank) {
    const Header& other = header(rank);
    wait_until([&] { return other.rounds_filled.load(std::memory_order_acquire) > round; });
    agree &= other.shapes[round % 2] == shape;
  }
  require(agree, "the ranks are out of step: their tables differ in shape");
}

}  // namespace octavo
