#include "ops/sampler.h"

#include "tests/formulas.h"

namespace octavo::tests {
namespace {

constexpr int kVocabulary = 1237;

// In steps of a quarter, so that many tie.
Table random_logits(Random& random, int rows) {
  Table logits = random_table(random, rows, kVocabulary, 8);
  for (float& logit : logits.values) logit = std::round(logit * 4) / 4;
  return logits;
}

SampleRequest plain_request(int row, float temperature) {
  return {row, temperature, 0, 1, 0, 0, {}, {}, {}, {}, 1, {}};
}

Numbers edited_logits(Numbers logits, const SampleRequest& request) {
  for (size_t i = 0; i < request.biased_ids.size(); ++i) logits[request.biased_ids[i]] += request.biases[i];
  for (size_t i = 0; i < request.penalised_ids.size(); ++i) {
    double& logit = logits[request.penalised_ids[i]];
    logit =
        (logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty) - request.penalties[i];
  }
  for (int id = 0; id < kVocabulary && !request.allowed_bits.empty(); ++id) {
    if (!(uint32_t(request.allowed_bits[id / 32]) >> id % 32 & 1)) logits[id] = -HUGE_VAL;
  }
  return logits;
}

// Each token's probability, by sorting the whole vocabulary.
Numbers probabilities(Numbers logits, const SampleRequest& request) {
  const Integers order = ranking(logits);
  const auto drop_below = [&](double floor) {
    for (double& logit : logits) logit = logit < floor ? -HUGE_VAL : logit;
  };
  for (double& logit : logits) logit /= request.temperature;
  if (request.min_p > 0) drop_below(logits[order[0]] + std::log(request.min_p));
  if (request.top_k > 0) drop_below(logits[order[request.top_k - 1]]);
  if (request.top_p < 1) {
    const Numbers masses = softmax(logits);
    int last = 0;
    for (double mass = masses[order[0]]; mass < request.top_p;) mass += masses[order[++last]];
    drop_below(logits[order[last]]);
  }
  return softmax(logits);
}

TEST(sampling_with_every_filter) {
  Random random;
  const Table logits = random_logits(random, 4);
  std::vector<SampleRequest> requests;
  // A bit of the index turns on each feature.
  for (int index = 0; index < 128; ++index) {
    SampleRequest request = plain_request(random.below(logits.rows), index & 1 ? 0.7f : 0);
    request.uniform = random.fraction();
    if (index & 2) request.top_k = 1 + random.below(90);
    if (index & 4) request.top_p = 0.8;
    if (index & 8) request.min_p = 0.05;
    if (index & 16) {
      request.biased_ids = {5, kVocabulary - 1};
      request.biases = {-HUGE_VALF, 9};
    }
    if (index & 32) {
      request.penalised_ids = random.permutation(600);
      request.penalties.assign(600, 0.5f);
      request.repetition_penalty = 2;
    }
    for (int word = 0; index & 64 && word < ceil_div(kVocabulary, 32); ++word) {
      request.allowed_bits.push_back(word % 3 == 0 ? int32_t(random.bits()) : word % 3 - 2);
    }
    requests.push_back(request);
  }
  const Input buffer(logits);
  const std::vector<int> tokens = sample(machine.parallel, buffer, requests);
  expect(has_same_bits(table_of(buffer), logits), "the logits are left as they are");
  for (size_t i = 0; i < requests.size(); ++i) {
    begin_case("request " + std::to_string(i));
    const SampleRequest& request = requests[i];
    const int token = tokens[i];
    expect(token >= 0 && token < kVocabulary, "a token is sampled");
    expect(sample(machine.serial, buffer, {request})[0] == token, "the batch and the threads change no token");
    const Numbers edited = edited_logits(logits.numbers(request.row), request);
    if (request.temperature == 0) {
      expect(token == std::max_element(edited.begin(), edited.end()) - edited.begin(), "the first best token wins");
      continue;
    }
    const Numbers masses = probabilities(edited, request);
    const double before = std::accumulate(masses.begin(), masses.begin() + token, 0.);
    expect(masses[token] > 0 && before - 1e-6 <= request.uniform && request.uniform <= before + masses[token] + 1e-6,
           "the token covers the uniform number");
  }
}

TEST(one_long_row_is_shared_out_and_gives_the_same) {
  Random random;
  const int size = 20011;
  const Input logits(random_table(random, 1, size, 6));
  for (int index = 0; index < 32; ++index) {
    begin_case("request " + std::to_string(index));
    SampleRequest request = plain_request(0, index & 1 ? 1.3f : 0);
    request.uniform = random.fraction();
    if (index & 2) request.top_k = index & 4 ? 7 : 3000;
    if (index & 8) request.top_p = 0.99;
    for (int word = 0; index & 16 && word < ceil_div(size, 32); ++word) request.allowed_bits.push_back(random.bits());
    expect(sample(machine.parallel, logits, {request})[0] == sample(machine.serial, logits, {request, request})[1],
           "the threads change no token");
  }
  const Logprobs shared = logprobs(machine.parallel, logits, {{0, 77, 5}})[0];
  const Logprobs alone = logprobs(machine.serial, logits, {{0, 77, 5}, {0, 0, 0}})[0];
  expect(shared.logprob == alone.logprob && shared.rank == alone.rank && shared.top_logprobs == alone.top_logprobs,
         "the threads change no logprob");
}

TEST(a_uniform_number_on_a_border_takes_the_next_token) {
  const int size = 1 << 14;
  const Input logits(filled_table(1, size, 2));
  SampleRequest request = plain_request(0, 1);
  for (int token : {1, 1023, 1024, 9000, size - 1}) {
    const double border = double(token) / size;
    for (double uniform : {std::nextafter(border, 0.), border, border + 0.5 / size}) {
      request.uniform = uniform;
      expect(sample(machine.parallel, logits, {request})[0] == token - (uniform < border), "the token covers it");
    }
  }
}

TEST(requests_that_cannot_be_sampled) {
  Table logits = filled_table(3, kVocabulary, 0);
  logits.row(0)[kVocabulary - 1] = NAN;
  logits.row(1)[6] = HUGE_VALF;
  std::vector<SampleRequest> requests{plain_request(0, 1), plain_request(1, 0), plain_request(2, 1)};
  requests[2].allowed_bits.resize(ceil_div(kVocabulary, 32));
  const std::vector<int> wanted{kLogitsNotFinite, kLogitsNotFinite, kNoTokenAllowed};
  expect(sample(machine.parallel, Input(logits), requests) == wanted, "each request says why it failed");
}

TEST(logprobs_and_ranks) {
  Random random;
  const Table logits = random_logits(random, 3);
  const std::vector<LogprobQuery> queries{{0, 0, 0}, {1, kVocabulary - 1, 20}, {2, 600, kVocabulary}};
  const std::vector<Logprobs> results = logprobs(machine.parallel, Input(logits), queries);
  for (const LogprobQuery& query : queries) {
    const Logprobs& result = results[query.row];
    const Numbers masses = softmax(logits.numbers(query.row));
    const Integers order = ranking(masses);
    const double own = masses[query.token_id];
    expect(std::abs(result.logprob - std::log(own)) < 1e-5, "the token's logprob is right");
    expect(result.rank == 1 + std::count_if(masses.begin(), masses.end(), [&](double share) { return share > own; }),
           "the rank counts the better tokens");
    expect(result.top_token_ids == Integers(order.begin(), order.begin() + query.top_count), "the best come in order");
    for (int i = 0; i < query.top_count; ++i) {
      expect(std::abs(result.top_logprobs[i] - std::log(masses[order[i]])) < 1e-5, "the best logprobs are right");
    }
  }
}

}  // namespace
}  // namespace octavo::tests
