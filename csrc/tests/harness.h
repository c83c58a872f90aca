// Declares tests, and checks their results.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime/context.h"

namespace octavo::tests {

// What each test is given, once for each usable instruction set.
struct Machine {
  explicit Machine(const std::string& name) : instruction_set(name), serial(name, 1), parallel(name, 3) {}

  const std::string instruction_set;
  Context serial, parallel;
};

bool add_test(const char* name, void (*body)(Machine&));

#define TEST(name)                                      \
  void test_##name(Machine&);                           \
  const bool has_##name = add_test(#name, test_##name); \
  void test_##name([[maybe_unused]] Machine& machine)

// Names the case in hand, for the message of a failure.
void begin_case(const std::string& description);

inline void expect(bool holds, const char* claim) {
  if (!holds) throw std::runtime_error(std::string("expected that ") + claim);
}

template <typename Body>
bool is_refused(const Body& body) {
  try {
    body();
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

}  // namespace octavo::tests
