#include "ops/attention.h"

#include <cmath>

namespace octavo {
namespace {

// With fewer groups than this for each thread, their spans become tasks of their own.
constexpr int kGroupsPerThread = 8;

// One token's queries.
struct Query {
  int token;               // among all the step's
  int row;                 // in the queries, and in the output
  int first_key, end_key;  // Within a sequence, neither falls from one query to the next.
};

// Rows of one sequence and one KV head. The sequence's rows are its queries' (token, head) pairs.
struct RowGroup {
  int head, first_row, rows, length;
  const Query* queries;
  const int32_t* blocks;
  int first_span, end_span;
};

// One run of the op: the arithmetic of a group is the same however the groups are divided among threads.
class AttentionRun {
 public:
  AttentionRun(Context& context, const KvCache& cache, const AttentionOptions& options, const float* queries,
               float* output)
      : context_(context),
        cache_(cache),
        kernels_(cache.attention(context.kernels)),
        options_(options),
        queries_(queries),
        output_(output),
        heads_per_key_(options.query_heads / cache.heads),
        partial_floats_(cache.layout.padded_head_size + kPartialExtra) {}

  void add_sequence(const Query* queries, int query_count, int length, const int32_t* blocks) {
    const int rows = query_count * heads_per_key_;
    if (query_count == 0) return;
    double pairs = 0;
    for (int i = 0; i < query_count; ++i) pairs += queries[i].end_key - queries[i].first_key;
    const double keys = queries[query_count - 1].end_key - queries[0].first_key;
    context_.will_do({cache_.block_bytes() * keys / cache_.block_size,
                      cache_.layout.type == CacheType::kInt16 ? Arithmetic::kInt16 : Arithmetic::kFloat32,
                      2 * pairs * options_.query_heads * cache_.layout.head_size});
    for (int head = 0; head < cache_.heads; ++head) {
      for (int row = 0; row < rows; row += kSpanRows) {
        RowGroup group{head, row, std::min(kSpanRows, rows - row), length, queries, blocks, 0, 0};
        group.first_span = query_of(group, 0).first_key / kSpanTokens;
        group.end_span = ceil_div(query_of(group, group.rows - 1).end_key, kSpanTokens);
        groups_.push_back(group);
      }
    }
  }

  void run() {
    context_.reserve_for_threads(size_t(kSpanRows) * (kQueryStride + 2 * partial_floats_));
    const int threads = context_.pool.thread_count();
    const auto has_several_spans = [](const RowGroup& group) { return group.end_span - group.first_span > 1; };
    if (threads > 1 && int(groups_.size()) < kGroupsPerThread * threads &&
        std::any_of(groups_.begin(), groups_.end(), has_several_spans)) {
      run_by_span();
    } else {
      run_by_group();
    }
  }

 private:
  void run_by_group() {
    context_.pool.for_each(int(groups_.size()), [&](int index, int thread) {
      const RowGroup& group = groups_[index];
      float* queries = context_.floats_of(thread);
      float* partials = queries + kSpanRows * kQueryStride;
      float* state = partials + kSpanRows * partial_floats_;
      gather_queries(group, queries);
      attend(group, group.first_span, queries, state);
      for (int span = group.first_span + 1; span < group.end_span; ++span) {
        attend(group, span, queries, partials);
        merge(group, partials, state);
      }
      finish(group, state);
    });
  }

  void run_by_span() {
    struct Piece {
      int group, span;
      size_t offset;
    };
    std::vector<Piece> pieces;
    std::vector<size_t> group_offsets;
    size_t total = 0;
    for (int index = 0; index < int(groups_.size()); ++index) {
      group_offsets.push_back(total);
      for (int span = groups_[index].first_span; span < groups_[index].end_span; ++span) {
        pieces.push_back({index, span, total});
        total += groups_[index].rows * partial_floats_;
      }
    }
    float* partials = context_.shared_scratch.reserve<float>(total);
    context_.pool.for_each(int(pieces.size()), [&](int index, int thread) {
      const Piece& piece = pieces[index];
      gather_queries(groups_[piece.group], context_.floats_of(thread));
      attend(groups_[piece.group], piece.span, context_.floats_of(thread), partials + piece.offset);
    });
    context_.for_each_row(int(groups_.size()), int(total / groups_.size()), [&](size_t index) {
      const RowGroup& group = groups_[index];
      float* state = partials + group_offsets[index];
      for (int span = 1; span < group.end_span - group.first_span; ++span) {
        merge(group, state + span * (group.rows * partial_floats_), state);
      }
      finish(group, state);
    });
  }

  const Query& query_of(const RowGroup& group, int row) const {
    return group.queries[(group.first_row + row) / heads_per_key_];
  }
  int head_of(const RowGroup& group, int row) const {
    return group.head * heads_per_key_ + (group.first_row + row) % heads_per_key_;
  }
  // Where a row lies in the queries, and in the output.
  size_t offset_of(const RowGroup& group, int row) const {
    return (size_t(query_of(group, row).row) * options_.query_heads + head_of(group, row)) * cache_.layout.head_size;
  }

  void gather_queries(const RowGroup& group, float* queries) const {
    for (int row = 0; row < group.rows; ++row) {
      kernels_.prepare_query(queries_ + offset_of(group, row), options_.scale * cache_.key_factor(),
                             cache_.layout.head_size, queries + row * kQueryStride);
    }
  }

  void list_pages(const RowGroup& group, int span, int count, const uint8_t** pages) const {
    const int last_page = (group.length - 1) / kPageTokens, pages_per_block = cache_.pages_per_block();
    for (int i = 0; i < count; ++i) {
      const int page = std::min(last_page, span * kSpanPages + i);
      pages[i] = cache_.page(group.blocks[page / pages_per_block], group.head, page % pages_per_block);
    }
  }

  void attend(const RowGroup& group, int span, const float* queries, float* partials) const {
    const uint8_t* pages[kSpanPages + kPagesAhead];
    list_pages(group, span, kSpanPages, pages);
    const RowGroup& next = span + 1 < group.end_span || &group == &groups_.back() ? group : (&group)[1];
    list_pages(next, &next == &group ? span + 1 : next.first_span, kPagesAhead, pages + kSpanPages);
    int first[kSpanRows], end[kSpanRows];
    for (int row = 0; row < group.rows; ++row) {
      const Query& query = query_of(group, row);
      first[row] = std::clamp(query.first_key - span * kSpanTokens, 0, kSpanTokens);
      end[row] = std::clamp(query.end_key - span * kSpanTokens, 0, kSpanTokens);
    }
    kernels_.attend_span({cache_.layout, pages, group.rows, queries, first, end, options_.soft_cap, partials});
  }

  void merge(const RowGroup& group, const float* partials, float* state) const {
    context_.kernels.merge_partials(partials, group.rows, cache_.layout.padded_head_size, state);
  }

  void finish(const RowGroup& group, const float* state) const {
    for (int row = 0; row < group.rows; ++row, state += partial_floats_) {
      const float* softmax = state + cache_.layout.padded_head_size;
      float total = softmax[kPartialTotal];
      if (!options_.sinks.empty()) total += std::exp(options_.sinks[head_of(group, row)] - softmax[kPartialMaximum]);
      context_.kernels.scale(state, cache_.value_factor() / total, cache_.layout.head_size,
                             output_ + offset_of(group, row));
    }
  }

  Context& context_;
  const KvCache& cache_;
  const AttentionKernels& kernels_;
  const AttentionOptions& options_;
  const float* const queries_;
  float* const output_;
  const int heads_per_key_;
  const size_t partial_floats_;
  std::vector<RowGroup> groups_;
};

class PagedAttention : public Op {
 public:
  PagedAttention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options, bool takes_rows)
      : Op("attention", 5 + options.takes_visible_ends + takes_rows, 1),
        cache_(std::move(cache)),
        options_(options),
        takes_rows_(takes_rows) {
    require(options.sinks.empty() || int(options.sinks.size()) == options.query_heads, "each query head needs a sink");
    require(options.query_heads > 0 && options.query_heads % cache_->heads == 0,
            "KV heads must divide the query heads");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer& queries = *inputs[0];
    const size_t sequences = inputs[2]->size(), first_start = cache_->group * sequences;
    require(queries.width() == options_.query_heads * cache_->layout.head_size, "the queries do not match the heads");
    require(inputs[1]->size() == sequences + 1 && inputs[3]->size() > first_start + sequences,
            "each sequence needs a start and an end");
    const int32_t* query_starts =
        inputs[1]->indices(takes_rows_ ? INT32_MAX : queries.rows() + 1, "a query start is out of range");
    const int token_count = query_starts[sequences];
    const int32_t* lengths = inputs[2]->integers();
    const int32_t* block_starts =
        inputs[3]->indices(inputs[4]->size() + 1, "a block start is out of range") + first_start;
    const int32_t* blocks = inputs[4]->integers();
    std::vector<Query> listed = list_queries(token_count, takes_rows_ ? inputs.back() : nullptr);
    require(query_starts[0] == 0 && int(listed.size()) == queries.rows(), "each query needs a sequence");
    const bool sees_ahead = options_.takes_visible_ends && inputs[5]->size() > 0;
    require(!sees_ahead || inputs[5]->size() == size_t(token_count), "each token needs a visible end");
    const int32_t* visible_ends = sees_ahead ? inputs[5]->integers() : nullptr;

    AttentionRun run(context, *cache_, options_, queries.floats(),
                     outputs[0]->resize_floats(queries.rows(), queries.width()));
    Query *next = listed.data(), *const last = next + listed.size();
    for (size_t i = 0; i < sequences; ++i) {
      const int query_count = query_starts[i + 1] - query_starts[i];
      require(query_count >= 0 && query_count <= lengths[i], "a sequence has more queries than tokens");
      require(int64_t(block_starts[i + 1] - block_starts[i]) * cache_->block_size >= lengths[i],
              "a sequence has too few blocks");
      // Only this group's blocks are checked, so that a layer's cost does not grow with the number of groups.
      const auto is_inside = [&](int32_t block) { return block >= 0 && block < cache_->block_count(); };
      require(std::all_of(blocks + block_starts[i], blocks + block_starts[i + 1], is_inside),
              "a block is outside the cache");
      Query* const first = next;
      for (; next != last && next->token < query_starts[i + 1]; ++next) {
        const int position = lengths[i] - (query_starts[i + 1] - next->token);
        const int reach = options_.window > 0 ? options_.window : lengths[i];
        next->first_key = std::max(0, position + 1 - reach);
        next->end_key = position + (options_.is_causal ? 1 : std::min(reach, lengths[i] - position));
        if (!visible_ends) continue;
        next->end_key = visible_ends[next->token];
        require(next->end_key > position && next->end_key <= lengths[i], "a visible end is outside its chunk");
        require(next == first || next->end_key >= next[-1].end_key, "a token sees less far than the one before it");
      }
      run.add_sequence(first, int(next - first), lengths[i], blocks + block_starts[i]);
    }
    run.run();
  }

 private:
  // In the order of the tokens, and with no keys yet.
  static std::vector<Query> list_queries(int token_count, const Buffer* rows) {
    const int32_t* tokens = rows ? rows->indices(token_count, "a row number is out of range") : nullptr;
    std::vector<Query> listed(rows ? rows->size() : token_count);
    for (int row = 0; row < int(listed.size()); ++row) listed[row] = {rows ? tokens[row] : row, row, 0, 0};
    if (rows) std::sort(listed.begin(), listed.end(), [](const Query& a, const Query& b) { return a.token < b.token; });
    return listed;
  }

  const std::shared_ptr<const KvCache> cache_;
  const AttentionOptions options_;
  const bool takes_rows_;
};

}  // namespace

std::shared_ptr<Op> make_paged_attention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options,
                                         bool takes_rows) {
  return std::make_shared<PagedAttention>(std::move(cache), options, takes_rows);
}

}  // namespace octavo
