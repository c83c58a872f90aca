#include "ops/kv_cache.h"

namespace octavo {
namespace {

bool has_token_scales(CacheType type) { return type == CacheType::kFloat16 || type == CacheType::kInt16; }

PageLayout lay_out_page(CacheType type, int head_size, float key_scale, float value_scale) {
  const size_t dimension_bytes = kPageTokens * (type == CacheType::kFloat32 ? 4 : has_token_scales(type) ? 2 : 1);
  const int keys = round_up(head_size, type == CacheType::kInt16 ? 2 : 1), padded = round_up(head_size, 16);
  return {type, head_size, padded, dimension_bytes * keys, dimension_bytes * padded, key_scale, value_scale};
}

class RopeAndCache : public Op {
 public:
  RopeAndCache(std::shared_ptr<KvCache> cache, int query_heads, std::vector<Norm> head_norms)
      : Op("rope_and_cache", 3, 1),
        cache_(std::move(cache)),
        query_heads_(query_heads),
        head_norms_(std::move(head_norms)) {
    require(head_norms_.size() != 1 && head_norms_.size() <= 3, "queries and keys each need a norm");
    for (const Norm& norm : head_norms_)
      require(norm.width() == cache_->layout.head_size, "a norm does not match the heads");
    require(query_heads > 0 && query_heads % cache_->heads == 0, "KV heads must divide the query heads");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Kernels& kernels = context.kernels;
    const KvCache& cache = *cache_;
    const int rows = inputs[0]->rows(), head_size = cache.layout.head_size, pairs = inputs[1]->width() / 2;
    const int width = (query_heads_ + 2 * cache.heads) * head_size, group = query_heads_ / cache.heads;
    const size_t first_slot = size_t(cache.group) * rows;
    require(inputs[0]->width() == width, "the input's width does not match the heads");
    require(inputs[1]->rows() == rows && inputs[2]->size() >= first_slot + rows, "each token needs angles and a slot");
    require(2 * pairs == inputs[1]->width() && 2 * pairs <= head_size, "the angles do not fit a head");
    const float* input = inputs[0]->floats();
    const float* all_angles = inputs[1]->floats();
    const int32_t* slots =
        inputs[2]->indices(int64_t(cache.block_count()) * cache.block_size, "a slot is outside the cache") + first_slot;
    float* queries = outputs[0]->resize_floats(rows, query_heads_ * head_size);

    // A page's keys share cache lines, so a task takes a run of tokens. It takes several heads, since those are what
    // lies together in the input. Both are cut down where threads would have no task.
    constexpr int kHeadsTogether = 8;
    const int share = rows * cache.heads / context.pool.thread_count();
    const int run = std::clamp(share, 1, std::clamp(rows, 1, kPageTokens));
    const int together = std::clamp(share / run / 4, 1, std::min(cache.heads, kHeadsTogether));
    const int sets = ceil_div(cache.heads, together);
    context.for_each_row(ceil_div(rows, run) * sets, run * together * (group + 2) * head_size, [&](size_t task) {
      const int first_head = int(task) % sets * together, first_row = int(task) / sets * run;
      const int count = std::min(together, cache.heads - first_head);
      for (int index = 0; index < std::min(run, rows - first_row) * count; ++index) {
        const int row = first_row + index / count, head = first_head + index % count;
        const float* heads = input + size_t(row) * width;
        const float* angles = all_angles + size_t(row) * 2 * pairs;
        const auto turn = [&](int index, int norm, float* target) {
          const float* source = heads + index * head_size;
          if (!head_norms_.empty()) head_norms_[norm].apply(kernels, source, target);
          kernels.rotate(head_norms_.empty() ? source : target, angles, pairs, head_size, target);
        };
        for (int query = head * group; query < (head + 1) * group; ++query) {
          turn(query, 0, queries + (size_t(row) * query_heads_ + query) * head_size);
        }
        float key[kMaxHeadSize], normed_value[kMaxHeadSize];
        turn(query_heads_ + head, 1, key);
        const float* value = heads + (query_heads_ + cache.heads + head) * head_size;
        if (head_norms_.size() == 3) {
          head_norms_[2].apply(kernels, value, normed_value);
          value = normed_value;
        }
        const int token = slots[row] % cache.block_size;
        cache.attention(kernels).write_page(cache.layout, key, value, token % kPageTokens,
                                            cache.page(slots[row] / cache.block_size, head, token / kPageTokens));
      }
    });
  }

 private:
  const std::shared_ptr<KvCache> cache_;
  const int query_heads_;
  const std::vector<Norm> head_norms_;
};

class RotateQueries : public Op {
 public:
  RotateQueries(int heads, int head_size, std::optional<Norm> norm)
      : Op("rotate_queries", 2, 1), heads_(heads), head_size_(head_size), norm_(std::move(norm)) {
    require(heads > 0 && head_size > 0 && head_size <= kMaxHeadSize, "unsupported head count or size");
    require(!norm_ || norm_->width() == head_size, "a norm does not match the heads");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), width = heads_ * head_size_, pairs = inputs[1]->width() / 2;
    require(inputs[0]->width() == width, "the input's width does not match the heads");
    require(inputs[1]->rows() == rows, "each token needs angles");
    require(2 * pairs == inputs[1]->width() && 2 * pairs <= head_size_, "the angles do not fit a head");
    const float* input = inputs[0]->floats();
    const float* angles = inputs[1]->floats();
    float* output = outputs[0]->resize_floats(rows, width);
    context.for_each_row(rows, width, [&](size_t row) {
      for (size_t at = row * width; at < (row + 1) * width; at += head_size_) {
        if (norm_) norm_->apply(context.kernels, input + at, output + at);
        context.kernels.rotate(norm_ ? output + at : input + at, angles + row * 2 * pairs, pairs, head_size_,
                               output + at);
      }
    });
  }

 private:
  const int heads_, head_size_;
  const std::optional<Norm> norm_;
};

}  // namespace

KvCache::KvCache(CacheType type, int heads, int head_size, int block_size, float key_scale, float value_scale,
                 int group)
    : heads(heads),
      block_size(block_size),
      group(group),
      layout(lay_out_page(type, head_size, key_scale, value_scale)) {
  require(group >= 0, "a cache group cannot be negative");
  require(key_scale > 0 && value_scale > 0, "a cache's scales must be positive");
  require(type != CacheType::kInt16 || (key_scale == 1 && value_scale == 1), "an int16 cache makes its own scales");
  require(heads > 0 && head_size > 0 && head_size <= kMaxHeadSize, "unsupported head count or size");
  require(block_size > 0 && block_size % kPageTokens == 0, "the block size must be a multiple of 16");
  page_bytes_ = layout.key_bytes + layout.value_bytes + (has_token_scales(type) ? sizeof(TokenScales) : 0);
}

void KvCache::allocate(int block_count) {
  require(block_count > 0, "a cache needs at least one block");
  memory_ = reserve_pages(block_bytes() * block_count, /*starts_small=*/true);
  block_count_ = block_count;
}

void KvCache::share_memory(const KvCache& owner) {
  require(owner.block_bytes() == block_bytes(), "layers that share memory need blocks of one size");
  memory_ = owner.memory_;
  block_count_ = owner.block_count_;
}

std::shared_ptr<Op> make_rope_and_cache(std::shared_ptr<KvCache> cache, int query_heads, std::vector<Norm> head_norms) {
  return std::make_shared<RopeAndCache>(std::move(cache), query_heads, std::move(head_norms));
}

std::shared_ptr<Op> make_rotate_queries(int heads, int head_size, std::optional<Norm> norm) {
  return std::make_shared<RotateQueries>(heads, head_size, std::move(norm));
}

}  // namespace octavo
