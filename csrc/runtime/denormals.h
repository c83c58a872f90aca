#pragma once

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#include <xmmintrin.h>
#define OCTAVO_HAS_SLOW_DENORMALS
#endif

namespace octavo {

// While it lives, this thread takes denormal numbers for zero. An x86 core may need a hundred cycles for each of them.
// A task makes its own, so the result does not depend on which thread runs it.
class FlushDenormals {
 public:
#ifdef OCTAVO_HAS_SLOW_DENORMALS
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  const unsigned saved_;
#endif
};

}  // namespace octavo
