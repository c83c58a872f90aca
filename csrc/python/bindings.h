// What the files of bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/context.h"

namespace octavo {

namespace nb = nanobind;
using namespace nb::literals;

template <typename T, int kDimensions>
using Array = nb::ndarray<const T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using FloatList = Array<float, 1>;

// Native work holds the context and not the GIL.
class Working {
 public:
  // With a name, the time is charged to it.
  explicit Working(Context& context, const char* name = nullptr)
      : lock_(context.in_use), clock_(context.clock), name_(name) {
    clock_.start();
    context.pool.advance();
  }
  ~Working() {
    if (name_ != nullptr) clock_.charge(name_);
  }

 private:
  nb::gil_scoped_release release_;
  std::lock_guard<std::mutex> lock_;
  OpClock& clock_;
  const char* const name_;
};

template <typename T>
std::vector<T> to_vector(const Array<T, 1>& array) {
  return {array.data(), array.data() + array.size()};
}

void bind_matrices(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace octavo
