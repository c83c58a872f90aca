#pragma once

#include <thread>

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

namespace octavo {

// Spins for a short while, and returns whether `done` came true. Otherwise yields the core to whoever
// needs it, which may be the very thread that we wait for.
template <typename Done>
bool spin(const Done& done) {
  constexpr int kSpinsBetweenYields = 256;
  for (int i = 0; i < kSpinsBetweenYields; ++i) {
    if (done()) return true;
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace octavo
