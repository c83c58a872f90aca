#pragma once

#include <memory>

#include "ops/kv_cache.h"

namespace octavo {

struct AttentionOptions {
  int query_heads;
  float scale;
  int window;      // a token sees the keys that are fewer than this many positions away; 0 for all
  float soft_cap;  // 0 for none
  bool is_causal;
  // Whether the op also takes, for each token, the position after the last key that it sees. That list may be empty.
  bool takes_visible_ends = false;
  // For each query head, a score that joins its softmax and has no value. Empty for none.
  std::vector<float> sinks = {};
};

// (queries, query starts, sequence lengths, block starts, block ids, [visible ends], [rows]) -> attention over the
// cache. Sequence i owns the tokens from start i to start i + 1, which are its last ones; likewise the blocks. With
// `takes_rows`, there are queries and results only for the listed tokens, in that order.
std::shared_ptr<Op> make_paged_attention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options,
                                         bool takes_rows = false);

// (queries, keys and values side by side; rotary angles; segment starts) -> attention within each segment.
// `pages` is working memory, which layers may share.
std::shared_ptr<Op> make_packed_attention(std::shared_ptr<KvCache> pages, const AttentionOptions& options,
                                          std::vector<Norm> head_norms = {});

}  // namespace octavo
