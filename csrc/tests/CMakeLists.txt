# Tests of the C++ that need no Python, so that they also run under an emulator or a sanitizer.
cmake_minimum_required(VERSION 3.18)
project(octavo_tests LANGUAGES CXX)

add_subdirectory(.. core)
if(CMAKE_CROSSCOMPILING AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Optimised in full for Arm, the plain C++ kernels take longer to compile than all the rest.
  target_compile_options(octavo_portable PRIVATE -O1)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(octavo_tests ${sources})
target_link_libraries(octavo_tests PRIVATE octavo_core)
# These take longer to compile than to run.
set_target_properties(octavo_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(NOT MSVC)
  target_compile_options(octavo_tests PRIVATE -Og -ffp-contract=off -Wall -Wextra)
endif()
