#pragma once

#include <array>
#include <cstddef>

namespace octavo {

// What a product's operands are. A CPU has a peak rate for each. Narrow codes have at most 7 bits, and meet int8.
enum class Arithmetic { kFloat32, kInt16, kInt8, kNarrowCodes };

// What any kernel would have to read and multiply. With a machine's peak rates, it gives the least possible time.
struct Workload {
  Workload() = default;
  Workload(double bytes, Arithmetic arithmetic, double count) : bytes(bytes) { products[int(arithmetic)] = count; }

  Workload& operator+=(const Workload& other) {
    bytes += other.bytes;
    for (size_t i = 0; i < products.size(); ++i) products[i] += other.products[i];
    return *this;
  }

  double bytes = 0;
  std::array<double, 4> products{};  // by Arithmetic
};

}  // namespace octavo
