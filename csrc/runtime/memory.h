#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace octavo {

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
  // Zeroed, and aligned to a cache line.
  Bytes allocate(size_t size);

 private:
  Bytes mapping_;
  size_t size_ = 0, used_ = 0;
};

// Working memory that grows until it is replaced by an empty one. Growing loses its contents.
class Scratch {
 public:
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

  Bytes memory_;
  size_t size_ = 0;
};

}  // namespace octavo
