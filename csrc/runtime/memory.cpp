#include "runtime/memory.h"

#include <algorithm>
#include <cstring>
#include <new>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace octavo {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kArenaMapping = size_t{128} << 20;

constexpr size_t align_up(size_t value, size_t alignment) { return (value + alignment - 1) & ~(alignment - 1); }

}  // namespace

Bytes reserve_pages(size_t size, [[maybe_unused]] bool starts_small) {
  size = std::max(size, kCacheLine);
#ifdef _WIN32
  void* start = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (start == nullptr) throw std::bad_alloc();
  return Bytes(static_cast<uint8_t*>(start), [](uint8_t* data) { VirtualFree(data, 0, MEM_RELEASE); });
#else
  const bool huge = size >= kHugePage;
  const size_t mapped = huge ? size + kHugePage : size;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* data = reinterpret_cast<uint8_t*>(align_up(reinterpret_cast<uintptr_t>(start), huge ? kHugePage : 1));
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, size, MADV_HUGEPAGE);
  if (huge && starts_small) madvise(data, kHugePage, MADV_NOHUGEPAGE);
#endif
  return Bytes(data, [start, mapped](uint8_t*) { munmap(start, mapped); });
#endif
}

Bytes Arena::allocate(size_t size) {
  size = align_up(size, kCacheLine);
  if (size >= kArenaMapping / 4) return reserve_pages(size);
  if (used_ + size > size_) {
    mapping_ = reserve_pages(kArenaMapping);
    size_ = kArenaMapping;
    used_ = 0;
  }
  Bytes piece(mapping_, mapping_.get() + used_);
  used_ += size;
  return piece;
}

void Scratch::grow(size_t size) {
  size = std::max(size, size_ + size_ / 2);
  if (size >= kHugePage / 8) {
    memory_ = reserve_pages(size);
  } else {
    constexpr std::align_val_t alignment{kCacheLine};
    memory_ = Bytes(static_cast<uint8_t*>(::operator new(size, alignment)),
                    [](uint8_t* data) { ::operator delete(data, std::align_val_t{kCacheLine}); });
  }
  size_ = size;
}

void Scratch::poison() {
  if (size_ > 0) std::memset(memory_.get(), 0xff, size_);
}

}  // namespace octavo
