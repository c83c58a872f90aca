#pragma once

#include <chrono>
#include <map>
#include <string>

namespace octavo {

// Adds up the time that each kind of op has taken.
class OpClock {
 public:
  void start() { last_ = std::chrono::steady_clock::now(); }
  // Counts the time since the last call. `name` is a literal.
  void charge(const char* name) {
    const auto before = last_;
    start();
    seconds_[name] += std::chrono::duration<double>(last_ - before).count();
  }
  std::map<std::string, double> seconds_by_op() const {
    std::map<std::string, double> sums;
    for (const auto& [name, seconds] : seconds_) sums[name] += seconds;
    return sums;
  }

 private:
  std::chrono::steady_clock::time_point last_;
  std::map<const char*, double> seconds_;
};

}  // namespace octavo
