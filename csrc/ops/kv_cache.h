#pragma once

#include <memory>
#include <optional>

#include "ops/rowwise.h"

namespace octavo {

// One layer's keys and values, as [block][head][page]. Memory is committed as blocks are first written.
class KvCache {
 public:
  KvCache(CacheType type, int heads, int head_size, int block_size, float key_scale, float value_scale, int group = 0);

  void allocate(int block_count);
  // Uses the blocks of a layer that has the same shape and is in another cache group.
  void share_memory(const KvCache& owner);
  // Leaves it with no blocks.
  void release() {
    memory_.reset();
    block_count_ = 0;
  }

  size_t block_bytes() const { return page_bytes_ * heads * pages_per_block(); }
  int block_count() const { return block_count_; }
  const Bytes& memory() const { return memory_; }
  int pages_per_block() const { return block_size / kPageTokens; }
  // What turns the keys and the values, as the kernels read them, into the true ones.
  float key_factor() const { return layout.key_scale * read_factor(); }
  float value_factor() const { return layout.value_scale * read_factor(); }
  const AttentionKernels& attention(const Kernels& kernels) const {
    return layout.type == CacheType::kInt16 ? kernels.integer_attention : kernels.float_attention;
  }
  uint8_t* page(int block, int head, int page_in_block) const {
    return memory_.get() + ((size_t(block) * heads + head) * pages_per_block() + page_in_block) * page_bytes_;
  }

  const int heads, block_size;
  // The slots and the block starts of a step have a part for each cache group. This layer reads that one.
  const int group;
  const PageLayout layout;

 private:
  float read_factor() const { return layout.type == CacheType::kFloat8E4m3 ? kE4m3Factor : 1; }

  size_t page_bytes_;
  int block_count_ = 0;
  Bytes memory_;
};

// (queries, keys and values side by side; rotary angles; cache slots) -> rotated queries.
// Writes the rotated keys and the values to the cache.
// `head_norms` is empty, or has the norm of each query head, of each key head, and perhaps of each value head.
// They apply first.
std::shared_ptr<Op> make_rope_and_cache(std::shared_ptr<KvCache> cache, int query_heads, std::vector<Norm> head_norms);

// (queries, rotary angles) -> rotated queries, for a layer that writes no cache. `norm` applies to each head first.
std::shared_ptr<Op> make_rotate_queries(int heads, int head_size, std::optional<Norm> norm);

}  // namespace octavo
