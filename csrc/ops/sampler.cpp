#include "ops/sampler.h"

#include "ops/row_sampler.h"

namespace octavo {
namespace {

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

// Calls body(index, sampler) for each of `items`, which name rows. Several run side by side, and one has the pool.
template <typename Item, typename Body>
void for_each_sampler(Context& context, const Buffer& logits, const std::vector<Item>& items, const Body& body) {
  const float* rows = logits.floats();
  const int size = logits.width();
  context.reserve_for_threads(RowSampler::scratch_floats(size));
  const auto visit = [&](int index, int thread) {
    body(index, RowSampler(context, thread, items.size() == 1, rows + size_t(items[index].row) * size, size));
  };
  if (items.size() == 1) return visit(0, 0);
  context.pool.for_each(int(items.size()), visit);
}

}  // namespace

std::vector<int> sample(Context& context, const Buffer& logits, const std::vector<SampleRequest>& requests) {
  for (const SampleRequest& request : requests) check(request, logits.rows(), logits.width());
  std::vector<int> token_ids(requests.size());
  for_each_sampler(context, logits, requests,
                   [&](int index, RowSampler row) { token_ids[index] = row.sample(requests[index]); });
  return token_ids;
}

std::vector<Logprobs> logprobs(Context& context, const Buffer& logits, const std::vector<LogprobQuery>& queries) {
  const int size = logits.width();
  std::vector<Logprobs> results;
  for (const LogprobQuery& query : queries) {
    require(query.row >= 0 && query.row < logits.rows(), "a query's row is out of range");
    require(query.token_id >= 0 && query.token_id < size, "a token id is outside the vocabulary");
    require(query.top_count >= 0 && query.top_count <= size, "more logprobs asked for than there are tokens");
    results.push_back({NAN, 0, std::vector<int32_t>(query.top_count), std::vector<float>(query.top_count)});
  }
  for_each_sampler(context, logits, queries,
                   [&](int index, RowSampler row) { row.describe(queries[index].token_id, results[index]); });
  return results;
}

}  // namespace octavo
