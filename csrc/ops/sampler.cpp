#include "ops/sampler.h"

#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>

namespace octavo {
namespace {

// One thread's view of one row, with four vocabulary-sized arrays to work in. Nothing sorts the vocabulary.
class RowSampler {
 public:
  static constexpr size_t kArrays = 4;

  RowSampler(Context& context, int thread, const float* logits, int size)
      : kernels_(context.kernels),
        logits_(logits),
        size_(size),
        edited_(context.floats_of(thread)),
        weights_(edited_ + size),
        spare_(weights_ + size),
        ids_(reinterpret_cast<int32_t*>(spare_ + size)) {}

  int sample(const SampleRequest& request) {
    if (!kernels_.all_finite(logits_, size_)) return kLogitsNotFinite;
    edit(request);
    const float best = kernels_.maximum(logits_, size_);
    if (best < -FLT_MAX) return kNoTokenAllowed;
    if (request.temperature == 0) {
      kernels_.select_at_least(logits_, size_, best, 0, ids_);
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
      total = kernels_.exponentiate(logits_, size_, best, sharpness, weights_);
      // The tokens under this weight add up to less than the mass that top-p cuts off.
      const float negligible = std::clamp(float((1 - request.top_p) * total / size_ / 2), FLT_MIN, 1.f);
      count = kernels_.select_at_least(weights_, size_, negligible, 0, ids_);
      for (int i = 0; i < count; ++i) weights_[i] = weights_[ids_[i]];
    }
    return pick(count, request.top_p < 1 ? nucleus_floor(count, request.top_p * total) : FLT_MIN, request.uniform);
  }

  // The result's lists come sized.
  void describe(int token_id, Logprobs& result) {
    if (!kernels_.all_finite(logits_, size_)) return;
    const float best = kernels_.maximum(logits_, size_), own = logits_[token_id];
    const double log_total = best + std::log(kernels_.exponentiate(logits_, size_, best, 1, weights_));
    result.logprob = float(own - log_total);
    result.rank = 1 + kernels_.select_at_least(logits_, size_, std::nextafter(own, HUGE_VALF), 0, ids_);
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
  void edit(const SampleRequest& request) {
    if (request.biased_ids.empty() && request.penalised_ids.empty() && request.allowed_bits.empty()) return;
    std::copy_n(logits_, size_, edited_);
    logits_ = edited_;
    for (size_t i = 0; i < request.biased_ids.size(); ++i) edited_[request.biased_ids[i]] += request.biases[i];
    for (size_t i = 0; i < request.penalised_ids.size(); ++i) {
      float& logit = edited_[request.penalised_ids[i]];
      if (logit < -FLT_MAX) continue;
      logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
      // An extreme penalty must not turn a token into a ban or a NaN.
      logit = std::clamp(logit - request.penalties[i], -FLT_MAX, FLT_MAX);
    }
    for (int word = 0; word < int(request.allowed_bits.size()); ++word) {
      const uint32_t bits = uint32_t(request.allowed_bits[word]);
      if (bits == UINT32_MAX) continue;
      float* logits = edited_ + word * 32;
      const int count = std::min(32, size_ - word * 32);
      if (bits == 0) {
        std::fill_n(logits, count, -HUGE_VALF);
      } else {
        for (int bit = 0; bit < count; ++bit) logits[bit] = bits >> bit & 1 ? logits[bit] : -HUGE_VALF;
      }
    }
  }

  // Leaves in ids_, in order, the tokens at or above `floor` that are among the best `wanted`, ties included.
  int select_top(int wanted, float floor) {
    constexpr int kStride = 512;
    int count = 0;
    int64_t prune_at = 2 * int64_t(wanted);
    for (int start = 0; start < size_; start += kStride) {
      count += kernels_.select_at_least(logits_ + start, std::min(kStride, size_ - start), floor, start, ids_ + count);
      if (count <= (start + kStride < size_ ? prune_at : wanted)) continue;
      for (int i = 0; i < count; ++i) spare_[i] = logits_[ids_[i]];
      std::nth_element(spare_, spare_ + wanted - 1, spare_ + count, std::greater<float>());
      floor = spare_[wanted - 1];
      count = int(std::remove_if(ids_, ids_ + count, [&](int32_t id) { return logits_[id] < floor; }) - ids_);
      prune_at = 2 * int64_t(count);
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

  // Inverts the distribution function, in the order of the token ids.
  int pick(int count, float floor, double uniform) const {
    double total = 0;
    for (int i = 0; i < count; ++i) total += weights_[i] >= floor ? weights_[i] : 0;
    double rest = uniform * total;
    int chosen = 0;
    for (int i = 0; i < count && rest >= 0; ++i) {
      if (weights_[i] < floor) continue;
      chosen = i;
      rest -= weights_[i];
    }
    return ids_[chosen];
  }

  const Kernels& kernels_;
  const float* logits_;
  const int size_;
  float* const edited_;
  float* const weights_;
  float* const spare_;
  int32_t* const ids_;
};

void check(const SampleRequest& request, int rows, int size) {
  require(request.row >= 0 && request.row < rows, "a request's row is out of range");
  require(request.temperature == 0 || (request.temperature >= FLT_MIN && request.temperature <= FLT_MAX),
          "bad temperature");
  require(request.top_p > 0 && request.top_p <= 1 && request.min_p >= 0 && request.min_p <= 1, "bad top_p or min_p");
  require(request.repetition_penalty > 0 && request.repetition_penalty <= FLT_MAX, "bad repetition penalty");
  require(
      request.biased_ids.size() == request.biases.size() && request.penalised_ids.size() == request.penalties.size(),
      "each edited token needs a value");
  for (const auto* ids : {&request.biased_ids, &request.penalised_ids}) {
    for (int32_t id : *ids) require(id >= 0 && id < size, "an edited token is outside the vocabulary");
  }
  for (float bias : request.biases) require(bias < 1e30f, "a bias is too large");
  for (float penalty : request.penalties) require(std::isfinite(penalty), "a penalty is not finite");
  require(request.allowed_bits.empty() || int(request.allowed_bits.size()) == ceil_div(size, 32),
          "the mask does not match the vocabulary");
}

}  // namespace

std::vector<int> sample(Context& context, const Buffer& logits, const std::vector<SampleRequest>& requests) {
  const float* rows = logits.floats();
  const int size = logits.width();
  for (const SampleRequest& request : requests) check(request, logits.rows(), size);
  context.reserve_for_threads(RowSampler::kArrays * size);
  std::vector<int> token_ids(requests.size());
  context.pool.for_each(int(requests.size()), [&](int index, int thread) {
    const SampleRequest& request = requests[index];
    token_ids[index] = RowSampler(context, thread, rows + size_t(request.row) * size, size).sample(request);
  });
  return token_ids;
}

std::vector<Logprobs> logprobs(Context& context, const Buffer& logits, const std::vector<LogprobQuery>& queries) {
  const float* rows = logits.floats();
  const int size = logits.width();
  std::vector<Logprobs> results;
  for (const LogprobQuery& query : queries) {
    require(query.row >= 0 && query.row < logits.rows(), "a query's row is out of range");
    require(query.token_id >= 0 && query.token_id < size, "a token id is outside the vocabulary");
    require(query.top_count >= 0 && query.top_count <= size, "more logprobs asked for than there are tokens");
    results.push_back({NAN, 0, std::vector<int32_t>(query.top_count), std::vector<float>(query.top_count)});
  }
  context.reserve_for_threads(RowSampler::kArrays * size);
  context.pool.for_each(int(queries.size()), [&](int index, int thread) {
    const LogprobQuery& query = queries[index];
    RowSampler(context, thread, rows + size_t(query.row) * size, size).describe(query.token_id, results[index]);
  });
  return results;
}

}  // namespace octavo
