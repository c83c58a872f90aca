#pragma once

#include <memory>

#include "ops/kv_cache.h"

namespace octavo {

struct AttentionOptions {
  int query_heads;
  float scale;
  int window;      // the keys that a token sees, itself included; 0 for all
  float soft_cap;  // 0 for none
};

// (queries, query starts, sequence lengths, block starts, block ids) -> causal attention over the cache.
// Sequence i owns the queries from start i to start i + 1, which are its last tokens; likewise the blocks.
std::shared_ptr<Op> make_paged_attention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options);

}  // namespace octavo
