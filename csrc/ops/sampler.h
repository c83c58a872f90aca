#pragma once

#include <vector>

#include "runtime/buffer.h"
#include "runtime/context.h"

namespace octavo {

// One token to sample. The Python class of the same name explains the fields.
struct SampleRequest {
  int row;
  float temperature;
  int top_k;
  double top_p, min_p, uniform;
  std::vector<int32_t> biased_ids;
  std::vector<float> biases;
  std::vector<int32_t> penalised_ids;
  std::vector<float> penalties;
  float repetition_penalty = 1;
  std::vector<int32_t> allowed_bits;
};

constexpr int kLogitsNotFinite = -1, kNoTokenAllowed = -2;

// A token, or one of the two codes above, for each request. The logits are left as they are.
std::vector<int> sample(Context& context, const Buffer& logits, const std::vector<SampleRequest>& requests);

struct LogprobQuery {
  int row, token_id, top_count;
};

struct Logprobs {
  float logprob;
  int rank;
  std::vector<int32_t> top_token_ids;
  std::vector<float> top_logprobs;
};

// The rank is 0 where the logits are not finite.
std::vector<Logprobs> logprobs(Context& context, const Buffer& logits, const std::vector<LogprobQuery>& queries);

}  // namespace octavo
