# The kernels, ops and runtime, as a library that knows nothing of Python.
include(CheckCXXCompilerFlag)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

add_library(octavo_options INTERFACE)
target_compile_features(octavo_options INTERFACE cxx_std_17)
target_include_directories(octavo_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# A multiply and an add that the compiler fused in one tile shape, and not in another, would make a
# token's logits depend on its batch. For MSVC, a pragma in kernels/vector/base.h forbids that.
if(NOT MSVC)
  add_compile_options(-ffp-contract=off -fno-strict-aliasing -Wall -Wextra)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_compile_options(/clang:-ffp-contract=off)
else()
  # Its older parser of lambdas loses constants that nested ones use.
  target_compile_options(octavo_options INTERFACE /permissive- /Zc:lambda /bigobj)
endif()
if(MSVC)
  # Otherwise a mutex crashes if another package has loaded an older msvcp140.dll first.
  target_compile_definitions(octavo_options INTERFACE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
elseif(MINGW)
  # Python does not look on the path for the compiler's DLLs.
  target_link_options(octavo_options INTERFACE -static)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # It would keep a second copy of the sums that a tile leaves in memory on purpose.
  add_compile_options(-fno-predictive-commoning)
endif()

set(OCTAVO_SANITIZERS "" CACHE STRING "What to pass to -fsanitize=, such as address,undefined or thread")
if(OCTAVO_SANITIZERS)
  if(MSVC)
    message(FATAL_ERROR "OCTAVO_SANITIZERS needs GCC or Clang.")
  endif()
  target_compile_options(octavo_options INTERFACE
    -fsanitize=${OCTAVO_SANITIZERS} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(octavo_options INTERFACE -fsanitize=${OCTAVO_SANITIZERS})
endif()

file(GLOB sources CONFIGURE_DEPENDS ops/*.cpp runtime/*.cpp)
add_library(octavo_core STATIC ${sources})
target_link_libraries(octavo_core PUBLIC octavo_options Threads::Threads)
if(OCTAVO_SANITIZERS MATCHES address)
  target_compile_definitions(octavo_core PUBLIC OCTAVO_FENCES_MEMORY)
endif()

# The same sources, compiled once for each instruction set.
set(integer_kernels kernels/integer_table.cpp)
set(all_kernels kernels/table.cpp ${integer_kernels})
function(add_kernels name sources)
  string(TOUPPER ${name} upper)
  add_library(octavo_${name} OBJECT ${${sources}})
  target_link_libraries(octavo_${name} PRIVATE octavo_options)
  target_compile_definitions(octavo_${name} PRIVATE OCTAVO_ISA=${name} OCTAVO_VECTOR="kernels/vector/${name}.h")
  target_compile_options(octavo_${name} PRIVATE ${ARGN})
  target_sources(octavo_core PRIVATE $<TARGET_OBJECTS:octavo_${name}>)
  target_compile_definitions(octavo_core PRIVATE OCTAVO_HAS_${upper})
endfunction()

add_kernels(portable all_kernels)

# The compiler is asked, since CMAKE_SYSTEM_PROCESSOR is the host's when a Mac or Windows builds for another CPU.
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64) || defined(_M_ARM64EC)
  #error
  #endif
  int main() {}" OCTAVO_TARGETS_X86_64)
check_cxx_source_compiles("
  #if !defined(__AARCH64EL__) && !defined(_M_ARM64)
  #error
  #endif
  int main() {}" OCTAVO_TARGETS_ARM64)

if(OCTAVO_TARGETS_ARM64)
  set(neon_flags -march=armv8.2-a+dotprod)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    set(neon_flags)
  elseif(MSVC)
    list(TRANSFORM neon_flags PREPEND /clang:)
  elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # It would move a tile's loads to the front before it counts the registers, and then spill the sums.
    list(APPEND neon_flags -fno-schedule-insns)
  endif()
  add_kernels(neon all_kernels ${neon_flags})

  list(TRANSFORM neon_flags REPLACE dotprod dotprod+i8mm)
  list(JOIN neon_flags " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("
    #include <arm_neon.h>
    int32x4_t sums;
    int8x16_t codes;
    int main() { sums = vmmlaq_s32(sums, codes, codes); }" OCTAVO_CAN_I8MM)
  if(OCTAVO_CAN_I8MM)
    add_kernels(i8mm integer_kernels ${neon_flags})
  endif()
endif()
if(NOT OCTAVO_TARGETS_X86_64)
  return()
endif()

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
elseif(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # On Windows, GCC aligns the stack to 16 bytes and yet spills wider vectors with aligned moves, which fault
  # (GCC bug 54412). The assembler can make every move an unaligned one.
  set(unaligned -Wa,-muse-unaligned-vector-move)
  check_cxx_compiler_flag(${unaligned} OCTAVO_CAN_UNALIGN_MOVES)
  if(NOT OCTAVO_CAN_UNALIGN_MOVES)
    message(FATAL_ERROR "With MinGW-w64, the AVX kernels need binutils 2.38 or later.")
  endif()
  list(APPEND avx2_flags ${unaligned})
  list(APPEND avx512_flags ${unaligned})
endif()
add_kernels(avx2 all_kernels ${avx2_flags})
add_kernels(avx512 all_kernels ${avx512_flags})

# It needs GCC 11, Clang 12 or MSVC 19.28.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  list(APPEND avx2_flags -mavxvnni)
endif()
list(JOIN avx2_flags " " CMAKE_REQUIRED_FLAGS)
check_cxx_source_compiles("
  #include <immintrin.h>
  __m256i a;
  int main() { a = _mm256_dpbusd_avx_epi32(a, a, a); }" OCTAVO_CAN_AVX_VNNI)
if(OCTAVO_CAN_AVX_VNNI)
  add_kernels(avx_vnni integer_kernels ${avx2_flags})
endif()
