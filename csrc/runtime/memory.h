#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

namespace octavo {

class ThreadPool;

using Bytes = std::shared_ptr<uint8_t>;

// AddressSanitizer knows no bounds within a mapping. So under it, each piece is a heap block of its own.
#ifdef OCTAVO_FENCES_MEMORY
constexpr bool kFencesMemory = true;
#else
constexpr bool kFencesMemory = false;
#endif

// Zeroed memory that the system commits as it is touched, in huge pages where it can.
// With `starts_small`, the first stretch has small pages, so that a little use takes little memory.
Bytes reserve_pages(size_t size, bool starts_small = false);

// Packs many weights into shared mappings, so that small ones sit in huge pages too.
class Arena {
 public:
  // With a NUMA node, its pages come from there.
  explicit Arena(int node = -1) : node_(node) {}

  // Zeroed, and aligned to a cache line.
  Bytes allocate(size_t size);
  // Touches the huge pages of the latest piece, and a few more, each on one thread. Threads that met on one page would
  // all clear a copy of it, so that small weights would load no faster than one thread clears memory.
  void commit_ahead(ThreadPool& pool);

 private:
  Bytes map(size_t size) const;

  int node_;
  Bytes mapping_;
  size_t size_ = 0, used_ = 0, committed_ = 0, total_ = 0;
};

// Keeps the mappings that short-lived buffers have let go. A fresh one costs a fault for each page.
class SparePages : public std::enable_shared_from_this<SparePages> {
 public:
  // At least `size` bytes with any content. They come back here when they are let go, on any thread.
  Bytes take(size_t size);

 private:
  void keep(size_t size, Bytes pages);

  std::mutex mutex_;
  // The oldest comes first.
  std::deque<std::pair<size_t, Bytes>> spare_;
  size_t total_ = 0;
};

// Working memory that grows until it is replaced by an empty one. Growing loses its contents.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::weak_ptr<SparePages> source) : source_(std::move(source)) {}

  template <typename T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) grow(count * sizeof(T));
    if constexpr (kFencesMemory) fence(count * sizeof(T));
    return data<T>();
  }
  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(memory_.get());
  }
  // Fills it with NaN, so that a test sees any read of stale data.
  void poison();

 private:
  void grow(size_t size);
  // Has AddressSanitizer report any access past `size`.
  void fence(size_t size);

  std::weak_ptr<SparePages> source_;
  Bytes memory_;
  size_t size_ = 0;
};

}  // namespace octavo
