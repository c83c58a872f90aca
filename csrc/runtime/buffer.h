#pragma once

#include <cstdint>

#include "runtime/check.h"
#include "runtime/memory.h"

namespace octavo {

// A dense table of float32 or int32 that flows between ops. An op sizes its outputs from its inputs,
// so one tape serves every batch without padding.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::weak_ptr<SparePages> source) : memory_(std::move(source)) {}

  int rows() const { return rows_; }
  int width() const { return width_; }
  size_t size() const { return size_t(rows_) * width_; }

  // Both lose the old contents.
  float* resize_floats(int rows, int width) { return resize<float>(rows, width, false); }
  int32_t* resize_integers(int rows, int width) { return resize<int32_t>(rows, width, true); }

  const float* floats() const {
    require(!integer_, "expected a buffer of floats");
    return memory_.data<float>();
  }
  const int32_t* integers() const {
    require(integer_, "expected a buffer of integers");
    return memory_.data<int32_t>();
  }
  // Integers that all lie in [0, limit).
  const int32_t* indices(int64_t limit, const char* message) const {
    const int32_t* values = integers();
    for (size_t i = 0; i < size(); ++i) require(values[i] >= 0 && values[i] < limit, message);
    return values;
  }
  void poison() { memory_.poison(); }

 private:
  template <typename T>
  T* resize(int rows, int width, bool integer) {
    T* data = memory_.reserve<T>(size_t(rows) * width);
    rows_ = rows;
    width_ = width;
    integer_ = integer;
    return data;
  }

  Scratch memory_;
  int rows_ = 0, width_ = 0;
  bool integer_ = false;
};

}  // namespace octavo
