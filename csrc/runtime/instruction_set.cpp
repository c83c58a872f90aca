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

#ifdef OCTAVO_HAS_NEON
#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif
#endif

namespace octavo {

namespace portable {
const Kernels& kernels();
}
namespace avx2 {
const Kernels& kernels();
}
namespace avx_vnni {
void set_integer_kernels(Kernels& kernels);
}
namespace avx512 {
const Kernels& kernels();
void set_spare_pipe_kernels(Kernels& kernels);
}  // namespace avx512
namespace neon {
const Kernels& kernels();
}
namespace i8mm {
void set_integer_kernels(Kernels& kernels);
}

namespace {

struct InstructionSet {
  const char* name;
  const Kernels& (*kernels)();
  bool is_offered = true;
};

// One instruction set's kernels, with the integer ones of an extension.
template <const Kernels& (*kBase)(), void (*kExtend)(Kernels&)>
const Kernels& extended() {
  static const Kernels table = [] {
    Kernels made = kBase();
    kExtend(made);
    return made;
  }();
  return table;
}

#ifdef OCTAVO_HAS_AVX2
struct Features {
  unsigned eax, ebx, ecx, edx;
};

Features cpu_features(unsigned leaf, unsigned subleaf = 0) {
  Features found{};
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&found), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, found.eax, found.ebx, found.ecx, found.edx);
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

bool is_amd() {
  constexpr unsigned kAuthenticAmd = 0x68747541;
  return cpu_features(0).ebx == kAuthenticAmd;
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr unsigned kAvxVnni = 1u << 4;
  return has_avx2() && cpu_features(7).eax >= 1 && has_all(cpu_features(7, 1).eax, kAvxVnni);
}
#endif

#ifdef OCTAVO_HAS_NEON
// Only the operating system may read Arm's feature registers. Older headers lack the names of these constants.
bool has_dot_product() {
#if defined(__linux__)
  constexpr unsigned kAsimdDp = 1u << 20;
  return (getauxval(AT_HWCAP) & kAsimdDp) != 0;
#elif defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  // macOS 11 lacks this key, and every Arm CPU that it runs on has the instruction.
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &found, &size, nullptr, 0) != 0 || found != 0;
#elif defined(_WIN32)
  constexpr DWORD kArmV82DpInstructionsAvailable = 43;
  return IsProcessorFeaturePresent(kArmV82DpInstructionsAvailable) != 0;
#else
  return false;
#endif
}

[[maybe_unused]] bool has_i8mm() {
#if defined(__linux__)
  constexpr unsigned kI8mm = 1u << 13;
  return (getauxval(AT_HWCAP2) & kI8mm) != 0;
#elif defined(__APPLE__)
  int found = 0;
  size_t size = sizeof found;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &found, &size, nullptr, 0) == 0 && found != 0;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> usable;
#ifdef OCTAVO_HAS_AVX2
  if (has_avx512()) {
    const Kernels& (*const by_vendor[])() = {avx512::kernels,
                                             extended<avx512::kernels, avx512::set_spare_pipe_kernels>};
    usable.push_back({"avx512", by_vendor[is_amd()]});
    usable.push_back({"avx512_of_other_vendor", by_vendor[!is_amd()], false});
  }
#ifdef OCTAVO_HAS_AVX_VNNI
  if (has_avx_vnni()) usable.push_back({"avx_vnni", extended<avx2::kernels, avx_vnni::set_integer_kernels>});
#endif
  if (has_avx2()) usable.push_back({"avx2", avx2::kernels});
#endif
#ifdef OCTAVO_HAS_I8MM
  if (has_dot_product() && has_i8mm()) usable.push_back({"i8mm", extended<neon::kernels, i8mm::set_integer_kernels>});
#endif
#ifdef OCTAVO_HAS_NEON
  if (has_dot_product()) usable.push_back({"neon", neon::kernels});
#endif
  usable.push_back({"portable", portable::kernels});
  return usable;
}

}  // namespace

std::vector<std::string> usable_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : detect()) {
    if (set.is_offered) names.push_back(set.name);
  }
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const InstructionSet& set : detect()) {
    if (instruction_set == set.name) return set.kernels();
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + instruction_set);
}

}  // namespace octavo
