#include "runtime/placement.h"

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

namespace octavo {
namespace {

// A bit for each processor or node, as the kernel takes them. Linux has at most 8,192 processors.
struct Mask {
  static constexpr int kBits = 8192, kWordBits = sizeof(unsigned long) * CHAR_BIT;

  bool has(int bit) const { return bit >= 0 && bit < kBits && (words[bit / kWordBits] >> bit % kWordBits & 1); }
  void add(int bit) { words[bit / kWordBits] |= 1ul << bit % kWordBits; }

  bool read_affinity() { return sched_getaffinity(0, sizeof words, reinterpret_cast<cpu_set_t*>(&words)) == 0; }
  void set_affinity() const { sched_setaffinity(0, sizeof words, reinterpret_cast<const cpu_set_t*>(&words)); }

  std::array<unsigned long, kBits / kWordBits> words{};
};

// Returns whether it did, and then `before` is the old affinity.
bool narrow_affinity(const std::vector<int>& processors, Mask& before) {
  if (processors.empty() || !before.read_affinity()) return false;
  Mask narrow;
  for (int processor : processors) {
    if (before.has(processor)) narrow.add(processor);
  }
  if (narrow.words == Mask{}.words) return false;
  narrow.set_affinity();
  return true;
}

}  // namespace

void bind_this_thread(const std::vector<int>& processors) {
  Mask before;
  narrow_affinity(processors, before);
}

void move_this_thread(const std::vector<int>& processors) {
  if (processors.empty() || std::count(processors.begin(), processors.end(), sched_getcpu()) > 0) return;
  if (Mask before; narrow_affinity(processors, before)) before.set_affinity();
}

void prefer_node(void* pages, size_t size, int node) {
  // From numaif.h, which comes with libnuma.
  constexpr int kDefaultPolicy = 0, kPreferredPolicy = 1, kMostNodes = 1024;
  int policy = kDefaultPolicy;
  // A container may forbid both calls. Then a page lies on the node of the thread that first writes it.
  if (node < 0 || node >= kMostNodes || syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) != 0) return;
  if (policy != kDefaultPolicy) return;
  Mask nodes;
  nodes.add(node);
  // The kernel reads one bit less than it is told.
  syscall(SYS_mbind, pages, size, long{kPreferredPolicy}, nodes.words.data(), kMostNodes + 1ul, 0ul);
}

}  // namespace octavo
#else
namespace octavo {

void bind_this_thread(const std::vector<int>&) {}
void move_this_thread(const std::vector<int>&) {}
void prefer_node(void*, size_t, int) {}

}  // namespace octavo
#endif
