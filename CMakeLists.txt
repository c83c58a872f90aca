cmake_minimum_required(VERSION 3.18)
project(octavo LANGUAGES CXX)

add_subdirectory(csrc)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC csrc/python/module.cpp csrc/python/matrices.cpp csrc/python/ops.cpp)
target_link_libraries(_native PRIVATE octavo_core)
install(TARGETS _native LIBRARY DESTINATION octavo/ops/cpu)
