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

Draw plain_draw(int row, float temperature) { return {row, temperature, 0, 1, 0, 0, {}, {}, {}, {}, 1, {}}; }

Numbers edited_logits(Numbers logits, const Draw& draw) {
  for (size_t i = 0; i < draw.biased_ids.size(); ++i) logits[draw.biased_ids[i]] += draw.biases[i];
  for (size_t i = 0; i < draw.penalised_ids.size(); ++i) {
    double& logit = logits[draw.penalised_ids[i]];
    logit = (logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty) - draw.penalties[i];
  }
  for (int id = 0; id < kVocabulary && !draw.allowed_bits.empty(); ++id) {
    if (!(uint32_t(draw.allowed_bits[id / 32]) >> id % 32 & 1)) logits[id] = -HUGE_VAL;
  }
  return logits;
}

// Each token's probability, by sorting the whole vocabulary.
Numbers probabilities(Numbers logits, const Draw& draw) {
  const Integers order = ranking(logits);
  const auto drop_below = [&](double floor) {
    for (double& logit : logits) logit = logit < floor ? -HUGE_VAL : logit;
  };
  for (double& logit : logits) logit /= draw.temperature;
  if (draw.min_p > 0) drop_below(logits[order[0]] + std::log(draw.min_p));
  if (draw.top_k > 0) drop_below(logits[order[draw.top_k - 1]]);
  if (draw.top_p < 1) {
    const Numbers shares = softmax(logits);
    int last = 0;
    for (double mass = shares[order[0]]; mass < draw.top_p;) mass += shares[order[++last]];
    drop_below(logits[order[last]]);
  }
  return softmax(logits);
}

TEST(draws_with_every_filter) {
  Random random;
  const Table logits = random_logits(random, 4);
  std::vector<Draw> draws;
  // A bit of the index turns on each feature.
  for (int index = 0; index < 128; ++index) {
    Draw draw = plain_draw(random.below(logits.rows), index & 1 ? 0.7f : 0);
    draw.uniform = random.fraction();
    if (index & 2) draw.top_k = 1 + random.below(90);
    if (index & 4) draw.top_p = 0.8;
    if (index & 8) draw.min_p = 0.05;
    if (index & 16) {
      draw.biased_ids = {5, kVocabulary - 1};
      draw.biases = {-HUGE_VALF, 9};
    }
    if (index & 32) {
      draw.penalised_ids = random.permutation(600);
      draw.penalties.assign(600, 0.5f);
      draw.repetition_penalty = 2;
    }
    for (int word = 0; index & 64 && word < ceil_div(kVocabulary, 32); ++word) {
      draw.allowed_bits.push_back(word % 3 == 0 ? int32_t(random.bits()) : word % 3 - 2);
    }
    draws.push_back(draw);
  }
  const Input buffer(logits);
  const std::vector<int> tokens = sample(machine.parallel, buffer, draws);
  expect(has_same_bits(table_of(buffer), logits), "the logits are left as they are");
  for (size_t i = 0; i < draws.size(); ++i) {
    begin_case("draw " + std::to_string(i));
    const Draw& draw = draws[i];
    const int token = tokens[i];
    expect(token >= 0 && token < kVocabulary, "a token is drawn");
    expect(sample(machine.serial, buffer, {draw})[0] == token, "the batch and the threads change no token");
    const Numbers edited = edited_logits(logits.numbers(draw.row), draw);
    if (draw.temperature == 0) {
      expect(token == std::max_element(edited.begin(), edited.end()) - edited.begin(), "the first best token wins");
      continue;
    }
    const Numbers shares = probabilities(edited, draw);
    const double before = std::accumulate(shares.begin(), shares.begin() + token, 0.);
    expect(shares[token] > 0 && before - 1e-6 <= draw.uniform && draw.uniform <= before + shares[token] + 1e-6,
           "the token covers the uniform number");
  }
}

TEST(draws_that_cannot_be_made) {
  Table logits = filled_table(3, kVocabulary, 0);
  logits.row(0)[kVocabulary - 1] = NAN;
  logits.row(1)[6] = HUGE_VALF;
  std::vector<Draw> draws{plain_draw(0, 1), plain_draw(1, 0), plain_draw(2, 1)};
  draws[2].allowed_bits.resize(ceil_div(kVocabulary, 32));
  const std::vector<int> wanted{kLogitsNotFinite, kLogitsNotFinite, kNoTokenAllowed};
  expect(sample(machine.parallel, Input(logits), draws) == wanted, "each draw says why it failed");
}

TEST(logprobs_and_ranks) {
  Random random;
  const Table logits = random_logits(random, 3);
  const std::vector<LogprobQuery> queries{{0, 0, 0}, {1, kVocabulary - 1, 20}, {2, 600, kVocabulary}};
  const std::vector<Logprobs> results = logprobs(machine.parallel, Input(logits), queries);
  for (const LogprobQuery& query : queries) {
    const Logprobs& result = results[query.row];
    const Numbers shares = softmax(logits.numbers(query.row));
    const Integers order = ranking(shares);
    const double own = shares[query.token_id];
    expect(std::abs(result.logprob - std::log(own)) < 1e-5, "the token's logprob is right");
    expect(result.rank == 1 + std::count_if(shares.begin(), shares.end(), [&](double share) { return share > own; }),
           "the rank counts the better tokens");
    expect(result.top_token_ids == Integers(order.begin(), order.begin() + query.top_count), "the best come in order");
    for (int i = 0; i < query.top_count; ++i) {
      expect(std::abs(result.top_logprobs[i] - std::log(shares[order[i]])) < 1e-5, "the best logprobs are right");
    }
  }
}

}  // namespace
}  // namespace octavo::tests
