#include "runtime/instruction_set.h"

#include <stdexcept>

#ifdef OCTAVO_HAS_AVX2
#ifdef _MSC_VER
#include <immintrin.h>
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

namespace octavo {

namespace portable {
const Kernels& kernels();
}
namespace avx2 {
const Kernels& kernels();
}
namespace avx512 {
const Kernels& kernels();
}

namespace {

struct InstructionSet {
  const char* name;
  const Kernels& (*kernels)();
};

#ifdef OCTAVO_HAS_AVX2
struct Features {
  unsigned eax, ebx, ecx, edx;
};

Features cpu_features(unsigned leaf) {
  Features found{};
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&found), leaf, 0);
#else
  __cpuid_count(leaf, 0, found.eax, found.ebx, found.ecx, found.edx);
#endif
  return found;
}

// Which registers the operating system saves on a context switch.
unsigned saved_registers() {
#if defined(_MSC_VER) && !defined(__clang__)
  return unsigned(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

constexpr bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

bool has_avx2() {
  constexpr unsigned kFma = 1u << 12, kOsXsave = 1u << 27, kF16c = 1u << 29, kAvx2 = 1u << 5;
  return cpu_features(0).eax >= 7 && has_all(cpu_features(1).ecx, kFma | kOsXsave | kF16c) &&
         has_all(saved_registers(), 0x6) && has_all(cpu_features(7).ebx, kAvx2);
}

bool has_avx512() {
  constexpr unsigned kF = 1u << 16, kDq = 1u << 17, kBw = 1u << 30, kVl = 1u << 31, kVnni = 1u << 11;
  return has_avx2() && has_all(saved_registers(), 0xe6) && has_all(cpu_features(7).ebx, kF | kDq | kBw | kVl) &&
         has_all(cpu_features(7).ecx, kVnni);
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> usable;
#ifdef OCTAVO_HAS_AVX2
  if (has_avx512()) usable.push_back({"avx512", avx512::kernels});
  if (has_avx2()) usable.push_back({"avx2", avx2::kernels});
#endif
  usable.push_back({"portable", portable::kernels});
  return usable;
}

}  // namespace

std::vector<std::string> usable_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : detect()) names.push_back(set.name);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const InstructionSet& set : detect()) {
    if (instruction_set == set.name) return set.kernels();
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + instruction_set);
}

}  // namespace octavo
