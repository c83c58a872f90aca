# Compiles and links everything but the Python bindings for Windows, from Linux. `make mingw` runs it.
cmake_minimum_required(VERSION 3.20)
set(CMAKE_SYSTEM_NAME Windows)
project(octavo_mingw LANGUAGES CXX)

add_compile_options(-Werror)
add_subdirectory(../../csrc csrc)

# Debian patches its GCC not to write the spill that faults, so this one shows that our flags undo it.
file(GENERATE OUTPUT spill.cpp CONTENT [[__asm__("vmovaps %ymm0, (%rsp)");]])
target_sources(octavo_avx2 PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/spill.cpp)
target_sources(octavo_avx512 PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/spill.cpp)

# A DLL may have no undefined symbol.
file(GENERATE OUTPUT empty.cpp CONTENT "")
add_library(kernels SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(kernels PRIVATE -Wl,--whole-archive octavo_core -Wl,--no-whole-archive)
