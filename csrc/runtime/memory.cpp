#include "runtime/memory.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "runtime/placement.h"
#include "runtime/thread_pool.h"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <sys/mman.h>
#endif
#ifdef OCTAVO_FENCES_MEMORY
#include <sanitizer/asan_interface.h>
#endif

namespace octavo {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kArenaMapping = size_t{128} << 20;
constexpr size_t kMostSpare = size_t{128} << 20;

constexpr size_t align_up(size_t value, size_t alignment) { return (value + alignment - 1) & ~(alignment - 1); }

Bytes from_heap(size_t size) {
  return Bytes(static_cast<uint8_t*>(::operator new(size, std::align_val_t{kCacheLine})),
               [](uint8_t* data) { ::operator delete(data, std::align_val_t{kCacheLine}); });
}

}  // namespace

Bytes reserve_pages(size_t size, [[maybe_unused]] bool starts_small) {
  if (kFencesMemory) {
    Bytes block = from_heap(size);
    std::memset(block.get(), 0, size);
    return block;
  }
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

Bytes Arena::map(size_t size) const {
  Bytes pages = reserve_pages(size);
  if (!kFencesMemory) prefer_node(pages.get(), size, node_);
  return pages;
}

Bytes Arena::allocate(size_t size) {
  if (kFencesMemory || size >= kArenaMapping / 4) return map(size);
  size = align_up(size, kCacheLine);
  if (used_ + size > size_) {
    mapping_ = map(kArenaMapping);
    size_ = kArenaMapping;
    used_ = committed_ = 0;
  }
  Bytes piece(mapping_, mapping_.get() + used_);
  used_ += size;
  total_ += size;
  return piece;
}

void Arena::commit_ahead(ThreadPool& pool) {
  if (used_ <= committed_) return;
  // The last pages may never be used, so they are a small share of all.
  const size_t ahead = std::min(size_t(pool.thread_count()) * kHugePage, total_ / 64);
  const size_t end = std::min(size_, align_up(std::max(used_, committed_ + ahead), kHugePage));
  volatile uint8_t* first = mapping_.get() + committed_;
  pool.for_each(int((end - committed_) / kHugePage), [=](int page, int) { first[page * kHugePage] = 0; });
  committed_ = end;
}

Bytes SparePages::take(size_t size) {
  Bytes pages;
  {
    const std::lock_guard lock(mutex_);
    // The newest is the likeliest to be in a cache.
    const auto found = std::find_if(spare_.rbegin(), spare_.rend(), [&](const auto& spare) {
      return spare.first >= size && spare.first <= size + size / 4;
    });
    if (found != spare_.rend()) {
      size = found->first;
      pages = std::move(found->second);
      total_ -= size;
      spare_.erase(std::next(found).base());
    }
  }
  if (!pages) pages = reserve_pages(size);
  uint8_t* data = pages.get();
  return Bytes(data, [owner = weak_from_this(), size, pages = std::move(pages)](uint8_t*) mutable {
    if (const auto spare = owner.lock()) spare->keep(size, std::move(pages));
  });
}

void SparePages::keep(size_t size, Bytes pages) {
  if (size > kMostSpare) return;
  const std::lock_guard lock(mutex_);
  try {
    spare_.emplace_back(size, std::move(pages));
  } catch (const std::bad_alloc&) {
    // This runs in a destructor.
    return;
  }
  for (total_ += size; total_ > kMostSpare; spare_.pop_front()) total_ -= spare_.front().first;
}

void Scratch::grow(size_t size) {
  size = std::max(size, size_ + size_ / 2);
  const auto source = kFencesMemory ? nullptr : source_.lock();
  memory_ = size < kHugePage / 8 ? from_heap(size) : source ? source->take(size) : reserve_pages(size);
  size_ = size;
}

void Scratch::fence([[maybe_unused]] size_t size) {
#ifdef OCTAVO_FENCES_MEMORY
  ASAN_UNPOISON_MEMORY_REGION(memory_.get(), size);
  ASAN_POISON_MEMORY_REGION(memory_.get() + size, size_ - size);
#endif
}

void Scratch::poison() {
  fence(size_);
  if (size_ > 0) std::memset(memory_.get(), 0xff, size_);
}

}  // namespace octavo
