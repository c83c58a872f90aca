// octavo_tests [BEST]: runs every test on every usable instruction set, or on BEST, which must be the first choice.
#include <cstdio>

#include "tests/harness.h"

namespace octavo::tests {
namespace {

struct Test {
  const char* name;
  void (*body)(Machine&);
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

std::string current_case;

int count_failures(const std::string& instruction_set) {
  Machine machine(instruction_set);
  int failures = 0;
  for (const Test& test : all_tests()) {
    current_case.clear();
    try {
      test.body(machine);
    } catch (const std::exception& error) {
      std::printf("FAILED on %s: %s [%s]: %s\n", instruction_set.c_str(), test.name, current_case.c_str(),
                  error.what());
      ++failures;
    }
  }
  std::printf("%s: %d passed, %d failed\n", instruction_set.c_str(), int(all_tests().size()) - failures, failures);
  std::fflush(stdout);
  return failures;
}

}  // namespace

bool add_test(const char* name, void (*body)(Machine&)) {
  all_tests().push_back({name, body});
  return true;
}

void begin_case(const std::string& description) { current_case = description; }

}  // namespace octavo::tests

int main(int count, char** arguments) {
  std::vector<std::string> usable = octavo::usable_instruction_sets();
  if (count > 1 && usable[0] != arguments[1]) {
    std::printf("FAILED: the best instruction set is %s, and not %s\n", usable[0].c_str(), arguments[1]);
    return 1;
  }
  if (count > 1) usable.resize(1);
  int failures = 0;
  for (const std::string& name : usable) failures += octavo::tests::count_failures(name);
  return failures > 0;
}
