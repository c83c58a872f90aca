# The kernels, ops and runtime, as a library that knows nothing of Python.
find_package(Threads REQUIRED)

add_library(octavo_options INTERFACE)
target_compile_features(octavo_options INTERFACE cxx_std_17)
target_include_directories(octavo_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT MSVC)
  # A multiply and an add that the compiler fused in one tile shape, and not in another, would make a
  # token's logits depend on its batch.
  add_compile_options(-ffp-contract=off -fno-strict-aliasing -Wall -Wextra)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # It would keep a second copy of the sums that a tile leaves in memory on purpose.
  add_compile_options(-fno-predictive-commoning)
endif()

file(GLOB sources CONFIGURE_DEPENDS ops/*.cpp runtime/*.cpp)
add_library(octavo_core STATIC ${sources})
target_link_libraries(octavo_core PUBLIC octavo_options Threads::Threads)

# One source, compiled once for each instruction set.
function(add_kernels name)
  string(TOUPPER ${name} upper)
  add_library(octavo_${name} OBJECT kernels/table.cpp)
  target_link_libraries(octavo_${name} PRIVATE octavo_options)
  target_compile_definitions(octavo_${name} PRIVATE OCTAVO_ISA=${name} OCTAVO_VECTOR="kernels/vector/${name}.h")
  target_compile_options(octavo_${name} PRIVATE ${ARGN})
  target_sources(octavo_core PRIVATE $<TARGET_OBJECTS:octavo_${name}>)
  target_compile_definitions(octavo_core PRIVATE OCTAVO_HAS_${upper})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  if(MSVC)
    add_kernels(avx2 /arch:AVX2)
    add_kernels(avx512 /arch:AVX512)
  else()
    add_kernels(avx2 -mavx2 -mfma -mf16c)
    add_kernels(avx512 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  endif()
endif()
