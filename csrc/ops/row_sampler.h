#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "ops/sampler.h"

namespace octavo {

// One row, with four vocabulary-sized arrays to work in. Nothing sorts the vocabulary.
class RowSampler {
  // A pass over a row works on pieces, whose results are put together in order, whichever threads made them.
  static constexpr int kPieceSize = 1024;
  // The exponentials' kernel adds its terms in runs of this many, and a row's total adds the runs in order.
  static constexpr int kRunSize = 256;
  static constexpr int kPieceRuns = kPieceSize / kRunSize;

  struct Piece {
    double sums[kPieceRuns];
    // Of the edited logits. NaN if a raw one is not finite.
    float maximum;
    int count;
  };

 public:
  static size_t scratch_floats(int size) { return piece_floats(size) + size_t{4} * size; }

  // A row that `has_pool` runs on the pool's caller, and shares its passes out.
  RowSampler(Context& context, int thread, bool has_pool, const float* logits, int size)
      : context_(context),
        kernels_(context.kernels),
        has_pool_(has_pool),
        logits_(logits),
        size_(size),
        piece_count_(ceil_div(size, kPieceSize)),
        pieces_(reinterpret_cast<Piece*>(context.floats_of(thread))),
        edited_(context.floats_of(thread) + piece_floats(size)),
        weights_(edited_ + size),
        spare_(weights_ + size),
        ids_(reinterpret_cast<int32_t*>(spare_ + size)) {}

  int sample(const SampleRequest& request) {
    const bool edits = !request.biased_ids.empty() || !request.penalised_ids.empty() || !request.allowed_bits.empty();
    if (!survey(edits)) return kLogitsNotFinite;
    if (edits) edit(request);
    const float best = maximum();
    if (best < -FLT_MAX) return kNoTokenAllowed;
    if (request.temperature == 0) {
      select_top(size_, best);
      return ids_[0];
    }

    const bool limits_count = request.top_k > 0 && request.top_k < size_;
    const float sharpness = 1 / request.temperature;
    int count;
    double total;
    if (limits_count || request.min_p > 0) {
      const float floor = request.min_p > 0 ? best + request.temperature * float(std::log(request.min_p)) : -FLT_MAX;
      count = select_top(limits_count ? request.top_k : size_, floor);
      for (int i = 0; i < count; ++i) weights_[i] = logits_[ids_[i]];
      total = kernels_.exponentiate(weights_, count, best, sharpness, weights_);
    } else {
      total = exponentiate(best, sharpness);
      if (request.top_p == 1) return pick(size_, FLT_MIN, request.uniform);
      // The tokens under this weight add up to less than the mass that top-p cuts off.
      count = select_weights(std::clamp(float((1 - request.top_p) * total / size_ / 2), FLT_MIN, 1.f));
    }
    const float floor = request.top_p < 1 ? nucleus_floor(count, request.top_p * total) : FLT_MIN;
    return ids_[pick(count, floor, request.uniform)];
  }

  // The result's lists come sized.
  void describe(int token_id, Logprobs& result) {
    if (!survey(false)) return;
    const float best = maximum(), own = logits_[token_id];
    const double log_total = best + std::log(exponentiate(best, 1));
    result.logprob = float(own - log_total);
    result.rank = 1 + select_top(size_, std::nextafter(own, HUGE_VALF));
    const int top_count = int(result.top_token_ids.size());
    if (top_count == 0) return;
    std::partial_sort(ids_, ids_ + top_count, ids_ + select_top(top_count, -FLT_MAX),
                      [&](int32_t a, int32_t b) { return logits_[a] != logits_[b] ? logits_[a] > logits_[b] : a < b; });
    for (int i = 0; i < top_count; ++i) {
      result.top_token_ids[i] = ids_[i];
      result.top_logprobs[i] = float(logits_[ids_[i]] - log_total);
    }
  }

 private:
  static size_t piece_floats(int size) {
    return round_up(ceil_div(size, kPieceSize) * int(sizeof(Piece)), 64) / sizeof(float);
  }

  // Calls body(piece, start, length) for the pieces of the first `size` values.
  template <typename Body>
  void pass(int size, const Body& body) {
    const auto visit = [&](size_t index) {
      const int start = int(index) * kPieceSize;
      body(pieces_[index], start, std::min(kPieceSize, size - start));
    };
    if (has_pool_) return context_.for_each_row(ceil_div(size, kPieceSize), kPieceSize, visit);
    for (int index = 0; index < ceil_div(size, kPieceSize); ++index) visit(index);
  }

  // Finds each piece's maximum, and returns whether all logits are finite.
  bool survey(bool copies) {
    pass(size_, [&](Piece& piece, int start, int length) {
      piece.maximum = kernels_.all_finite(logits_ + start, length) ? kernels_.maximum(logits_ + start, length) : NAN;
      if (copies) std::copy_n(logits_ + start, length, edited_ + start);
    });
    return std::none_of(pieces_, pieces_ + piece_count_, [](const Piece& piece) { return std::isnan(piece.maximum); });
  }

  float maximum() const {
    float best = -HUGE_VALF;
    for (int index = 0; index < piece_count_; ++index) best = std::max(best, pieces_[index].maximum);
    return best;
  }

  void edit(const SampleRequest& request) {
    logits_ = edited_;
    for (size_t i = 0; i < request.biased_ids.size(); ++i) edited_[request.biased_ids[i]] += request.biases[i];
    for (size_t i = 0; i < request.penalised_ids.size(); ++i) {
      float& logit = edited_[request.penalised_ids[i]];
      if (logit < -FLT_MAX) continue;
      logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
      // An extreme penalty must not turn a token into a ban or a NaN.
      logit = std::clamp(logit - request.penalties[i], -FLT_MAX, FLT_MAX);
    }
    pass(size_, [&](Piece& piece, int start, int length) {
      for (int first = start; first < start + length && !request.allowed_bits.empty(); first += 32) {
        mask(uint32_t(request.allowed_bits[first / 32]), std::min(32, size_ - first), edited_ + first);
      }
      piece.maximum = kernels_.maximum(edited_ + start, length);
    });
  }

  static void mask(uint32_t bits, int count, float* logits) {
    if (bits == 0) {
      std::fill_n(logits, count, -HUGE_VALF);
    } else if (bits != UINT32_MAX) {
      for (int bit = 0; bit < count; ++bit) logits[bit] = bits >> bit & 1 ? logits[bit] : -HUGE_VALF;
    }
  }

  // Fills weights_ for the whole vocabulary, and returns their total.
  double exponentiate(float best, float sharpness) {
    pass(size_, [&](Piece& piece, int start, int length) {
      for (int at = 0; at < length; at += kRunSize) {
        piece.sums[at / kRunSize] = kernels_.exponentiate(logits_ + start + at, std::min(kRunSize, length - at), best,
                                                          sharpness, weights_ + start + at);
      }
    });
    double total = 0;
    for (int run = 0; run < ceil_div(size_, kRunSize); ++run) total += pieces_[run / kPieceRuns].sums[run % kPieceRuns];
    return total;
  }

  // Leaves in ids_, in order, the tokens at or above `floor` that are among the best `wanted`, ties included.
  int select_top(int wanted, float floor) {
    if (wanted <= piece_count_) {
      // That many tokens reach the last of the best pieces' maxima, so the other pieces need not be read.
      for (int index = 0; index < piece_count_; ++index) spare_[index] = pieces_[index].maximum;
      floor = std::max(floor, nth_largest_spare(wanted, piece_count_));
    }
    int count = 0;
    int64_t prune_at = 2 * int64_t(wanted);
    for (int start = 0; start < size_; start += kPieceSize) {
      if (pieces_[start / kPieceSize].maximum >= floor) {
        count +=
            kernels_.select_at_least(logits_ + start, std::min(kPieceSize, size_ - start), floor, start, ids_ + count);
      }
      if (count <= (start + kPieceSize < size_ ? prune_at : wanted)) continue;
      for (int i = 0; i < count; ++i) spare_[i] = logits_[ids_[i]];
      floor = nth_largest_spare(wanted, count);
      count = int(std::remove_if(ids_, ids_ + count, [&](int32_t id) { return logits_[id] < floor; }) - ids_);
      prune_at = 2 * int64_t(count);
    }
    return count;
  }

  float nth_largest_spare(int rank, int count) {
    std::nth_element(spare_, spare_ + rank - 1, spare_ + count, std::greater<float>());
    return spare_[rank - 1];
  }

  // Moves the weights that reach `floor` to the front, with their tokens in ids_.
  int select_weights(float floor) {
    pass(size_, [&](Piece& piece, int start, int length) {
      piece.count = kernels_.select_at_least(weights_ + start, length, floor, start, ids_ + start);
      for (int i = start; i < start + piece.count; ++i) weights_[i] = weights_[ids_[i]];
    });
    int count = 0;
    for (int index = 0; index < piece_count_; count += pieces_[index++].count) {
      std::memmove(ids_ + count, ids_ + index * kPieceSize, pieces_[index].count * sizeof(int32_t));
      std::memmove(weights_ + count, weights_ + index * kPieceSize, pieces_[index].count * sizeof(float));
    }
    return count;
  }

  // The weight of the last token needed, best first, to reach `mass`. Halves the candidates each round.
  float nucleus_floor(int count, double mass) {
    float* begin = spare_;
    float* end = std::copy_n(weights_, count, spare_);
    while (end - begin > 1) {
      float* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, std::greater<float>());
      const double upper = std::accumulate(begin, middle, 0.0);
      if (upper >= mass) {
        end = middle;
      } else {
        mass -= upper;
        begin = middle;
      }
    }
    return std::max(*begin, FLT_MIN);
  }

  // Inverts the distribution function of the first `count` weights, in their order, and returns a place among them.
  int pick(int count, float floor, double uniform) {
    const auto weight = [&](int i) -> double { return weights_[i] >= floor ? weights_[i] : 0; };
    if (count > kPieceSize) {
      if (const int chosen = pick_by_pieces(count, weight, uniform); chosen >= 0) return chosen;
    }
    double total = 0;
    for (int i = 0; i < count; ++i) total += weight(i);
    double rest = uniform * total;
    int chosen = 0;
    for (int i = 0; i < count && rest >= 0; ++i) {
      if (weights_[i] < floor) continue;
      chosen = i;
      rest -= weights_[i];
    }
    return chosen;
  }

  // The same choice from sums in another order, or -1 where their rounding could have changed it.
  template <typename Weight>
  int pick_by_pieces(int count, const Weight& weight, double uniform) {
    pass(count, [&](Piece& piece, int start, int length) {
      double sums[4] = {};
      int i = 0;
      for (; i + 4 <= length; i += 4) {
        for (int lane = 0; lane < 4; ++lane) sums[lane] += weight(start + i + lane);
      }
      for (; i < length; ++i) sums[0] += weight(start + i);
      piece.sums[0] = sums[0] + sums[1] + sums[2] + sums[3];
    });
    const int piece_count = ceil_div(count, kPieceSize);
    double total = 0;
    for (int index = 0; index < piece_count; ++index) total += pieces_[index].sums[0];
    // Each order has a total and a walk, and each of those errs by at most count * 2^-53 of the total.
    const double margin = std::ldexp(total * count, -50);
    double rest = uniform * total;
    int index = 0;
    for (; index < piece_count - 1 && rest >= pieces_[index].sums[0]; ++index) rest -= pieces_[index].sums[0];
    for (int i = index * kPieceSize; i < count && rest > margin; ++i) {
      if ((rest -= weight(i)) < -margin) return i;
    }
    return -1;
  }

  Context& context_;
  const Kernels& kernels_;
  const bool has_pool_;
  const float* logits_;
  const int size_, piece_count_;
  Piece* const pieces_;
  float* const edited_;
  float* const weights_;
  float* const spare_;
  int32_t* const ids_;
};

}  // namespace octavo
