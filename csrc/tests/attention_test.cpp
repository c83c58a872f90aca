#include "ops/attention.h"

#include "tests/formulas.h"

namespace octavo::tests {
namespace {

constexpr double kAttentionTolerance = 2e-5;
// Against numbers that are not rounded at all.
constexpr double kIntegerTolerance = 1e-3;
constexpr int kKeyHeads = 2, kQueryHeads = 6, kAllHeads = kQueryHeads + 2 * kKeyHeads;

struct CacheRecipe {
  CacheType type;
  FloatFormat format;
  float key_scale, value_scale;
};
constexpr CacheRecipe kCacheRecipes[] = {{CacheType::kFloat32, kSingle, 1, 1},
                                         {CacheType::kFloat16, kHalf, 1, 1},
                                         {CacheType::kFloat8E4m3, kE4m3, 0.25f, 0.03f},
                                         {CacheType::kFloat8E5m2, kE5m2, 1.5f, 2}};

constexpr CacheRecipe kIntegerCache{CacheType::kInt16, kSingle, 1, 1};

float token_scale(const Numbers& head) {
  double largest = 0;
  for (double value : head) largest = std::max(largest, std::abs(value));
  return largest == 0 || (largest >= 1. / 256 && largest <= 65504) ? 1 : std::ldexp(1.f, std::ilogb(largest) - 14);
}

// One sequence's tokens, as the cache should hold them.
class Tokens {
 public:
  Tokens(const Table& heads, const Table& angles, const CacheRecipe& cache, const std::vector<Norm>& norms)
      : count_(heads.rows), size_(heads.width / kAllHeads) {
    const int pairs = angles.width / 2;
    for (int token = 0; token < count_; ++token) {
      for (int head = 0; head < kAllHeads; ++head) {
        Numbers values(heads.row(token) + head * size_, heads.row(token) + (head + 1) * size_);
        const bool is_query = head < kQueryHeads, is_value = head >= kQueryHeads + kKeyHeads;
        const size_t norm = is_query ? 0 : is_value ? 2 : 1;
        if (norm < norms.size()) values = normalized(values, norms[norm]);
        for (int i = 0; i < pairs && !is_value; ++i) {
          const double cosine = angles.row(token)[i], sine = angles.row(token)[pairs + i];
          const double x = values[i], y = values[pairs + i];
          values[i] = x * cosine - y * sine;
          values[pairs + i] = x * sine + y * cosine;
        }
        float scale = is_value ? cache.value_scale : cache.key_scale;
        if (cache.type == CacheType::kFloat16) scale *= token_scale(values);
        for (int i = 0; i < size_ && !is_query; ++i) values[i] = cache.format.nearest(float(values[i]) / scale) * scale;
        heads_.push_back(values);
      }
    }
  }

  // With `visible_end`, every token sees at least that far.
  Numbers attention(int first_token, const AttentionOptions& options, int visible_end = 0) const {
    Numbers result;
    for (int token = first_token; token < count_; ++token) {
      for (int head = 0; head < kQueryHeads; ++head) append(result, attend(token, head, options, visible_end));
    }
    return result;
  }

 private:
  Numbers attend(int token, int head, const AttentionOptions& options, int visible_end) const {
    const int first = options.window > 0 ? std::max(0, token - options.window + 1) : 0;
    const int reach = options.is_causal ? 1 : options.window > 0 ? options.window : count_;
    const int end = std::clamp(token + reach, visible_end, count_),
              key_head = kQueryHeads + head * kKeyHeads / kQueryHeads;
    const Numbers& query = heads_[token * kAllHeads + head];
    Numbers scores, sums(size_);
    for (int other = first; other < end; ++other) {
      const Numbers& key = heads_[other * kAllHeads + key_head];
      const double score = std::inner_product(query.begin(), query.end(), key.begin(), 0.) * options.scale;
      scores.push_back(options.soft_cap > 0 ? options.soft_cap * std::tanh(score / options.soft_cap) : score);
    }
    if (!options.sinks.empty()) scores.push_back(options.sinks[head]);
    const Numbers weights = softmax(scores);
    for (int other = first; other < end; ++other) {
      const Numbers& value = heads_[other * kAllHeads + key_head + kKeyHeads];
      for (int i = 0; i < size_; ++i) sums[i] += weights[other - first] * value[i];
    }
    return sums;
  }

  const int count_, size_;
  std::vector<Numbers> heads_;
};

struct Sequence {
  int length, query_count;
  Integers blocks;
  Table queries;
  Tokens tokens;
};

// Sequences in scattered blocks of a cache that is otherwise full of NaN.
class PagedBatch {
 public:
  PagedBatch(Context& context, const CacheRecipe& recipe, int head_size, int block_size, int pairs,
             const std::vector<Norm>& norms)
      : cache_(std::make_shared<KvCache>(recipe.type, kKeyHeads, head_size, block_size, recipe.key_scale,
                                         recipe.value_scale)) {
    Random random;
    const int block_count = 960 / block_size;
    cache_->allocate(block_count);
    std::memset(cache_->page(0, 0, 0), 0xff, cache_->block_bytes() * block_count);
    const auto write = make_rope_and_cache(cache_, kQueryHeads, norms);
    const Integers free_blocks = Random().permutation(block_count);
    auto next_block = free_blocks.begin();
    // A chunk across the border of a span, a whole prompt, a first token, and a token that reads three spans.
    for (const auto& [length, query_count] : {std::pair{261, 10}, {19, 19}, {1, 1}, {530, 1}}) {
      const Integers blocks(next_block, next_block + ceil_div(length, block_size));
      next_block += blocks.size();
      Integers slots;
      for (int i = 0; i < length; ++i) slots.push_back(blocks[i / block_size] * block_size + i % block_size);
      const Table heads = random_table(random, length, kAllHeads * head_size, 2);
      const Table angles = random_table(random, length, 2 * pairs);
      const Table queries = run(context, *write, {heads, angles, slots}).slice(length - query_count, query_count);
      sequences_.push_back({length, query_count, blocks, queries, Tokens(heads, angles, recipe, norms)});
    }
  }

  Table check(Machine& machine, const AttentionOptions& options) const {
    Table queries{0, sequences_[0].queries.width, {}};
    Integers query_starts{0}, lengths, block_starts{0}, blocks;
    Numbers wanted;
    for (const Sequence& sequence : sequences_) {
      queries.values.insert(queries.values.end(), sequence.queries.values.begin(), sequence.queries.values.end());
      query_starts.push_back(queries.rows += sequence.query_count);
      lengths.push_back(sequence.length);
      blocks.insert(blocks.end(), sequence.blocks.begin(), sequence.blocks.end());
      block_starts.push_back(int(blocks.size()));
      append(wanted, sequence.tokens.attention(sequence.length - sequence.query_count, options));
    }
    const auto op = make_paged_attention(cache_, options);
    const Table whole = run(machine.serial, *op, {queries, query_starts, lengths, block_starts, blocks});
    expect_near(whole, wanted, tolerance());
    expect(has_same_bits(run(machine.parallel, *op, {queries, query_starts, lengths, block_starts, blocks}), whole),
           "threads change no bit");

    const Sequence& chunk = sequences_[0];
    for (int row = 0; row < chunk.query_count; row += 3) {
      const Integers length{chunk.length - chunk.query_count + row + 1}, starts{0, int(chunk.blocks.size())};
      const Table alone = run(machine.parallel, *op, {queries.slice(row, 1), Integers{0, 1}, length, starts, blocks});
      expect(has_same_bits(alone, whole.slice(row, 1)), "decode gives the bits of prefill");
    }
    return whole;
  }

  // The first chunk is one image, and some of its tokens are then asked for alone.
  void check_image(Machine& machine, const AttentionOptions& options) const {
    const Sequence& chunk = sequences_[0];
    const Integers ends(chunk.query_count, chunk.length), rows{9, 0, 4};
    std::vector<Input> inputs{chunk.queries,          Integers{0, chunk.query_count},
                              Integers{chunk.length}, Integers{0, int(chunk.blocks.size())},
                              chunk.blocks,           ends};
    const Table whole = run(machine.serial, *make_paged_attention(cache_, options), inputs);
    expect_near(whole, chunk.tokens.attention(chunk.length - chunk.query_count, options, chunk.length), tolerance());

    inputs[0] = run(machine.serial, *make_select_rows(), {chunk.queries, rows});
    inputs.push_back(rows);
    expect(has_same_bits(run(machine.parallel, *make_paged_attention(cache_, options, true), inputs),
                         run(machine.serial, *make_select_rows(), {whole, rows})),
           "leaving rows out changes no bit");
  }

 private:
  double tolerance() const {
    return cache_->layout.type == CacheType::kInt16 ? kIntegerTolerance : kAttentionTolerance;
  }

  const std::shared_ptr<KvCache> cache_;
  std::vector<Sequence> sequences_;
};

// Without rotation, so that the test rounds the very numbers that the cache does.
TEST(paged_attention_with_every_cache_type) {
  for (const CacheRecipe& recipe : kCacheRecipes) {
    const PagedBatch batch(machine.parallel, recipe, 22, 16, 0, {});
    for (const auto& [window, cap] : {std::pair{0, 0.f}, {7, 0.f}, {250, 2.f}}) {
      begin_case("type " + std::to_string(int(recipe.type)) + ", window " + std::to_string(window));
      batch.check(machine, {kQueryHeads, 0.3f, window, cap, true});
    }
  }
}

TEST(paged_attention_with_rope_and_head_norms) {
  Random random;
  const std::vector<Norm> norms = {{random.floats(80), {}, 1e-5f, false}, {random.floats(80), {}, 1e-5f, false}};
  const AttentionOptions options{kQueryHeads, 0.4f, 0, 0, true};
  PagedBatch(machine.parallel, kCacheRecipes[0], 80, 16, 29, norms).check(machine, options);
}

TEST(paged_attention_with_sinks_value_norms_and_an_image) {
  Random random;
  std::vector<Norm> norms;
  for (int i = 0; i < 3; ++i) norms.push_back({random.floats(6), {}, 1e-5f, false});
  PagedBatch(machine.parallel, kCacheRecipes[0], 6, 16, 0, norms)
      .check_image(machine, {kQueryHeads, 0.4f, 7, 0, true, true, random.floats(kQueryHeads, 3)});
}

TEST(paged_attention_in_integers) {
  Random random;
  for (int size : {21, 80}) {
    const PagedBatch batch(machine.parallel, kIntegerCache, size, size == 21 ? 16 : 48, 8, {});
    for (const auto& [window, cap] : {std::pair{0, 0.f}, {7, 0.f}, {250, 2.f}}) {
      begin_case("size " + std::to_string(size) + ", window " + std::to_string(window));
      batch.check(machine, {kQueryHeads, 0.3f, window, cap, true});
    }
    batch.check_image(machine, {kQueryHeads, 0.4f, 7, 0, true, true, random.floats(kQueryHeads, 3)});
  }
}

// Under a window, some rows of a tile see nothing of a span that the others read.
TEST(the_chunks_of_a_prompt_change_no_bit_of_integer_attention) {
  Random random;
  constexpr int kLength = 290, kBlocks = 19;
  const auto cache = std::make_shared<KvCache>(CacheType::kInt16, kKeyHeads, 3, 16, 1.f, 1.f);
  cache->allocate(kBlocks);
  std::memset(cache->page(0, 0, 0), 0xff, cache->block_bytes() * kBlocks);
  Integers slots(kLength), blocks(kBlocks);
  std::iota(slots.begin(), slots.end(), 0);
  std::iota(blocks.begin(), blocks.end(), 0);
  const Table heads = random_table(random, kLength, kAllHeads * 3, 2), angles = filled_table(kLength, 0, 0);
  const Table queries = run(machine.serial, *make_rope_and_cache(cache, kQueryHeads, {}), {heads, angles, slots});
  for (int window : {1, 20}) {
    begin_case("window " + std::to_string(window));
    const AttentionOptions options{kQueryHeads, 0.3f, window, 0, true};
    const auto op = make_paged_attention(cache, options);
    const auto attend = [&](Context& context, int first, int end) {
      return run(
          context, *op,
          {queries.slice(first, end - first), Integers{0, end - first}, Integers{end}, Integers{0, kBlocks}, blocks});
    };
    const Table whole = attend(machine.serial, 0, kLength);
    expect_near(whole, Tokens(heads, angles, kIntegerCache, {}).attention(0, options), kIntegerTolerance);
    for (const auto& [first, end] : {std::pair{241, 290}, {255, 257}, {274, 276}, {275, 276}}) {
      expect(has_same_bits(attend(machine.parallel, first, end), whole.slice(first, end - first)), "no bit differs");
    }
    expect(attend(machine.parallel, 9, 9).rows == 0, "no query has no result");
  }
}

TEST(integer_attention_with_the_largest_heads) {
  Random random;
  const AttentionOptions options{kQueryHeads, 0.1f, 0, 0, true};
  const Table heads = random_table(random, 17, kAllHeads * kMaxHeadSize), angles = filled_table(heads.rows, 0, 0);
  const auto pages = std::make_shared<KvCache>(CacheType::kInt16, kKeyHeads, kMaxHeadSize, 16, 1.f, 1.f);
  expect_near(run(machine.parallel, *make_packed_attention(pages, options), {heads, angles, Integers{0, heads.rows}}),
              Tokens(heads, angles, kIntegerCache, {}).attention(0, options), kIntegerTolerance);
}

// Random data never nears 2^31. Here queries are parallel to keys, and all of a span's values are the largest.
TEST(integer_attention_neither_overflows_nor_has_a_range) {
  const Integers starts{0, 258};
  const Table angles = filled_table(starts.back(), 0, 0);
  const AttentionOptions options{kQueryHeads, 0.01f, 0, 0, true};
  for (const auto& [size, exponent] : {std::pair{2, 0}, {16, 70}, {48, -70}}) {
    begin_case("size " + std::to_string(size));
    Table heads = filled_table(starts.back(), kAllHeads * size, 0);
    for (int token = 0; token < heads.rows; ++token) {
      for (int head = 0; head < kAllHeads; ++head) {
        // The second KV head has one key that points the other way, and a value of zeros.
        const bool is_odd = token == 3 && head >= kQueryHeads && head % 2;
        const float number = !is_odd ? 1.99f : head < kQueryHeads + kKeyHeads ? -1.99f : 0;
        std::fill_n(heads.row(token) + head * size, size,
                    std::ldexp(number, head < kQueryHeads ? -exponent : exponent));
      }
    }
    const auto pages = std::make_shared<KvCache>(CacheType::kInt16, kKeyHeads, size, 16, 1.f, 1.f);
    expect_near(run(machine.parallel, *make_packed_attention(pages, options), {heads, angles, starts}),
                Tokens(heads, angles, kIntegerCache, {}).attention(0, options), kIntegerTolerance);
  }
}

TEST(a_fault_in_integer_attention_reaches_the_tokens_that_see_it_and_no_others) {
  Random random;
  constexpr int kSize = 16, kTokens = 9, kFaulty = 5;
  const Table clean = random_table(random, kTokens, kAllHeads * kSize), angles = filled_table(kTokens, 0, 0);
  const auto pages = std::make_shared<KvCache>(CacheType::kInt16, kKeyHeads, kSize, 16, 1.f, 1.f);
  const auto op = make_packed_attention(pages, {kQueryHeads, 0.3f, 0, 0, true});
  const Table wanted = run(machine.serial, *op, {clean, angles, Integers{0, kTokens}});
  for (int head : {0, kQueryHeads, kQueryHeads + kKeyHeads}) {
    for (float fault : {NAN, HUGE_VALF}) {
      begin_case("head " + std::to_string(head));
      Table heads = clean;
      heads.row(kFaulty)[head * kSize + 3] = fault;
      const Table got = run(machine.serial, *op, {heads, angles, Integers{0, kTokens}});
      expect(has_same_bits(got.slice(0, kFaulty), wanted.slice(0, kFaulty)), "earlier tokens keep their bits");
      expect(std::isnan(got.row(head == 0 ? kFaulty : kTokens - 1)[0]), "the fault is passed on");
    }
  }
}

TEST(the_block_size_changes_no_bit) {
  const auto attend = [&](int block_size) {
    return PagedBatch(machine.serial, kCacheRecipes[0], 16, block_size, 8, {})
        .check(machine, {kQueryHeads, 0.25f, 0, 0, true});
  };
  expect(has_same_bits(attend(16), attend(48)), "the block size changes no bit");
}

// A token that sees only itself gets its own value back from the cache.
TEST(the_cache_rounds_to_even_and_only_8_bits_saturate) {
  for (CacheRecipe recipe : kCacheRecipes) {
    begin_case("type " + std::to_string(int(recipe.type)));
    recipe.key_scale = recipe.value_scale = 1;
    Table heads = filled_table(48, kAllHeads * 16, 0);
    for (int token = 0; token < heads.rows; ++token) {
      float* values = heads.row(token) + (kQueryHeads + kKeyHeads) * 16;
      for (int i = 0; i < kKeyHeads * 16; ++i) {
        // Quarters of the type's step, just above and just below a power of two.
        const double steps = std::ldexp(i / 2 - 8, -recipe.format.mantissa_bits - 2);
        values[i] = float(std::ldexp((i % 2 ? -1 : 1) * (1 + steps), token - 28));
      }
    }
    const Table angles = filled_table(heads.rows, 0, 0);
    const AttentionOptions options{kQueryHeads, 1, 1, 0, true};
    const auto op = make_packed_attention(std::make_shared<KvCache>(recipe.type, kKeyHeads, 16, 16, 1.f, 1.f), options);
    expect_exact(run(machine.serial, *op, {heads, angles, Integers{0, heads.rows}}),
                 Tokens(heads, angles, recipe, {}).attention(0, options));
  }
}

// Scaling by a power of two is exact, so the answer is that for the ordinary numbers, which float16 holds as they are.
TEST(a_float16_cache_has_the_range_of_float32) {
  Random random;
  constexpr int kSize = 22;
  const Integers starts{0, 270};
  const Table angles = filled_table(starts.back(), 0, 0);
  const auto attend = [&](Context& context, CacheType type, const Table& heads) {
    const auto pages = std::make_shared<KvCache>(type, kKeyHeads, kSize, 16, 1.f, 1.f);
    return run(context, *make_packed_attention(pages, {kQueryHeads, 0.3f, 0, 0, true}), {heads, angles, starts});
  };
  for (int exponent : {17, 60, -25, -60}) {
    begin_case("exponent " + std::to_string(exponent));
    Table heads = filled_table(starts.back(), kAllHeads * kSize, 0);
    for (int token = 0; token < heads.rows; ++token) {
      for (int head = 0; head < kAllHeads; ++head) {
        // Neighbouring tokens and heads get different scales.
        const int shift = (head < kQueryHeads ? -exponent : exponent) - random.below(4);
        for (int i = 0; i < kSize; ++i) {
          heads.row(token)[head * kSize + i] = float(std::ldexp(kHalf.decode(kHalf.random_code(random)), shift));
        }
      }
    }
    expect(has_same_bits(attend(machine.parallel, CacheType::kFloat16, heads),
                         attend(machine.serial, CacheType::kFloat32, heads)),
           "float16 gives the bits of float32");
  }
}

TEST(packed_attention_with_every_cache_type) {
  Random random;
  const Integers starts{0, 21, 21, 22, 57};
  for (const CacheRecipe& recipe : kCacheRecipes) {
    const Table heads = random_table(random, starts.back(), kAllHeads * 20, 2);
    const Table angles = random_table(random, heads.rows, recipe.type == CacheType::kFloat32 ? 20 : 0);
    const auto pages = std::make_shared<KvCache>(recipe.type, kKeyHeads, 20, 16, recipe.key_scale, recipe.value_scale);
    for (const AttentionOptions& options :
         {AttentionOptions{kQueryHeads, 0.3f, 0, 0, false}, AttentionOptions{kQueryHeads, 0.3f, 9, 2, false}}) {
      begin_case("type " + std::to_string(int(recipe.type)) + ", window " + std::to_string(options.window));
      const auto op = make_packed_attention(pages, options);
      const Table whole = run(machine.parallel, *op, {heads, angles, starts});
      for (size_t i = 0; i + 1 < starts.size(); ++i) {
        const int first = starts[i], count = starts[i + 1] - first;
        if (count == 0) continue;
        const Table own_heads = heads.slice(first, count), own_angles = angles.slice(first, count);
        const Table alone = run(machine.serial, *op, {own_heads, own_angles, Integers{0, count}});
        expect_near(alone, Tokens(own_heads, own_angles, recipe, {}).attention(0, options), kAttentionTolerance);
        expect(has_same_bits(alone, whole.slice(first, count)), "other segments and threads change no bit");
      }
    }
  }
}

}  // namespace
}  // namespace octavo::tests
