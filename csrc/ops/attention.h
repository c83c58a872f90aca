#pragma once

#include <memory>

#include "ops/kv_cache.h"

namespace octavo {

struct AttentionOptions {
  int query_heads;
  float scale;
  int window;      // the keys that a token sees, itself included; 0 for all
  float soft_cap;  // 0 for none
  bool is_causal;
};

// (queries, query starts, sequence lengths, block starts, block ids) -> attention over the cache.
// Sequence i owns the queries from start i to start i + 1, which are its last tokens; likewise the blocks.
std::shared_ptr<Op> make_paged_attention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options);

// (queries, keys and values side by side; rotary angles; segment starts) -> attention within each segment.
// `pages` is working memory, which layers may share.
std::shared_ptr<Op> make_packed_attention(std::shared_ptr<KvCache> pages, const AttentionOptions& options);

}  // namespace octavo
