#pragma once

#include <cstddef>
#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#endif

namespace octavo {

constexpr size_t kLineBytes = 64;

template <bool kToFirstLevel>
void prefetch_line(const uint8_t* line) {
#if !defined(_MSC_VER) || defined(__clang__)
  __builtin_prefetch(line, 0, kToFirstLevel ? 3 : 2);
#elif defined(_M_X64)
  _mm_prefetch(reinterpret_cast<const char*>(line), kToFirstLevel ? _MM_HINT_T0 : _MM_HINT_T1);
#else
  __prefetch(line);
#endif
}

}  // namespace octavo
