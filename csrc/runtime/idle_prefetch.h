// Each step streams the same weights in the same order, and memory is idle between its products. So a thread that
// waits fetches the weights that it multiplied next the last time. Fetching memory that has been freed does no harm.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "runtime/prefetch_line.h"

namespace octavo {

// Weights that a thread reads in order. A gated product reads two matrices by turns.
struct WeightStream {
  const uint8_t *first = nullptr, *second = nullptr;
  size_t bytes = 0;  // of each
};

// One thread's own.
class IdlePrefetch {
 public:
  // Small, since the thread looks for work only between pieces.
  static constexpr size_t kPieceBytes = 512;

  // It keeps no more than `budget` bytes ahead of the products.
  explicit IdlePrefetch(size_t budget) : budget_(budget) {}

  // For each task of an op. Only the first calls `stream`. Ops whose numbers are kSlots apart are taken for each other.
  template <typename Stream>
  void note(size_t op_number, const Stream& stream) {
    if (op_number % kSlots == latest_) return;
    successors_[latest_] = {stream(), op_number % kSlots};
    latest_ = cursor_ = op_number % kSlots;
    offset_ = fetched_ = 0;
  }

  // Has no bytes when there is nothing to fetch.
  WeightStream next_piece() {
    const auto& [stream, slot] = successors_[cursor_];
    if (fetched_ >= budget_ || stream.bytes == 0) return {};
    const WeightStream piece{stream.first + offset_, stream.second ? stream.second + offset_ : nullptr,
                             std::min(kPieceBytes, stream.bytes - offset_)};
    fetched_ += piece.bytes * (piece.second ? 2 : 1);
    offset_ += piece.bytes;
    if (offset_ == stream.bytes) cursor_ = slot, offset_ = 0;
    return piece;
  }

  template <typename Done>
  void fetch_until(const Done& done) {
    for (WeightStream piece; !done() && (piece = next_piece()).bytes > 0;) {
      for (const uint8_t* start : {piece.first, piece.second}) {
        for (size_t at = 0; start && at < piece.bytes; at += kLineBytes) prefetch_line<false>(start + at);
      }
    }
  }

 private:
  static constexpr size_t kSlots = 1024;
  struct Successor {
    WeightStream stream;
    size_t slot = 0;
  };

  size_t budget_, latest_ = kSlots, cursor_ = kSlots, offset_ = 0, fetched_ = 0;
  // The last stands for no op. This also keeps the fields above away from another thread's.
  std::array<Successor, kSlots + 1> successors_;
};

}  // namespace octavo
