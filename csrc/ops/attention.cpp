#include "ops/attention.h"

namespace octavo {
namespace {

// Rows that share each span of keys while it is in cache.
constexpr int kGroupRows = 48;
// With fewer groups than this for each thread, their spans become tasks of their own.
constexpr int kGroupsPerThread = 8;

// Rows of one sequence and one KV head. The sequence's rows are its queries' (token, head) pairs.
struct RowGroup {
  int head, first_row, rows;
  int first_query, first_position, length;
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
        options_(options),
        queries_(queries),
        output_(output),
        heads_per_key_(options.query_heads / cache.heads),
        partial_floats_(cache.layout.padded_head_size + kPartialExtra) {}

  void add_sequence(int first_query, int query_count, int length, const int32_t* blocks) {
    const int rows = query_count * heads_per_key_;
    for (int head = 0; head < cache_.heads; ++head) {
      for (int row = 0; row < rows; row += kGroupRows) {
        RowGroup group{head, row, std::min(kGroupRows, rows - row), first_query, length - query_count, length, blocks,
                       0,    0};
        group.first_span = first_key(position(group, 0)) / kSpanTokens;
        group.end_span = ceil_div(end_key(group, position(group, group.rows - 1)), kSpanTokens);
        groups_.push_back(group);
      }
    }
  }

  void run() {
    context_.reserve_for_threads(size_t(kGroupRows) * (kQueryStride + 2 * partial_floats_));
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
      float* partials = queries + kGroupRows * kQueryStride;
      float* state = partials + kGroupRows * partial_floats_;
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

  int position(const RowGroup& group, int row) const {
    return group.first_position + (group.first_row + row) / heads_per_key_;
  }
  int first_key(int position) const { return options_.window > 0 ? std::max(0, position + 1 - options_.window) : 0; }

  int end_key(const RowGroup& group, int position) const { return options_.is_causal ? position + 1 : group.length; }

  // Where a row lies in the queries, and in the output.
  size_t offset_of(const RowGroup& group, int row) const {
    row += group.first_row;
    const size_t token = group.first_query + row / heads_per_key_;
    return (token * options_.query_heads + group.head * heads_per_key_ + row % heads_per_key_) *
           cache_.layout.head_size;
  }

  void gather_queries(const RowGroup& group, float* queries) const {
    for (int row = 0; row < group.rows; ++row) {
      context_.kernels.scale(queries_ + offset_of(group, row), options_.scale * cache_.key_factor(),
                             cache_.layout.head_size, queries + row * kQueryStride);
    }
  }

  void attend(const RowGroup& group, int span, const float* queries, float* partials) const {
    const uint8_t* pages[kSpanPages + kPagesAhead];
    const int last_page = (group.length - 1) / kPageTokens, pages_per_block = cache_.pages_per_block();
    for (int i = 0; i < kSpanPages + kPagesAhead; ++i) {
      const int page = std::min(last_page, span * kSpanPages + i);
      pages[i] = cache_.page(group.blocks[page / pages_per_block], group.head, page % pages_per_block);
    }
    int first[kGroupRows], end[kGroupRows];
    for (int row = 0; row < group.rows; ++row) {
      const int own = position(group, row);
      first[row] = std::clamp(first_key(own) - span * kSpanTokens, 0, kSpanTokens);
      end[row] = std::clamp(end_key(group, own) - span * kSpanTokens, 0, kSpanTokens);
    }
    context_.kernels.attend_span({cache_.layout, pages, group.rows, queries, first, end, options_.soft_cap, partials});
  }

  void merge(const RowGroup& group, const float* partials, float* state) const {
    for (int row = 0; row < group.rows; ++row) {
      context_.kernels.merge_partial(partials + row * partial_floats_, cache_.layout.padded_head_size,
                                     state + row * partial_floats_);
    }
  }

  void finish(const RowGroup& group, const float* state) const {
    for (int row = 0; row < group.rows; ++row, state += partial_floats_) {
      const float total = state[cache_.layout.padded_head_size + kPartialTotal];
      context_.kernels.scale(state, cache_.value_factor() / total, cache_.layout.head_size,
                             output_ + offset_of(group, row));
    }
  }

  Context& context_;
  const KvCache& cache_;
  const AttentionOptions& options_;
  const float* const queries_;
  float* const output_;
  const int heads_per_key_;
  const size_t partial_floats_;
  std::vector<RowGroup> groups_;
};

class PagedAttention : public Op {
 public:
  PagedAttention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options)
      : Op("attention", 5, 1), cache_(std::move(cache)), options_(options) {
    require(options.query_heads > 0 && options.query_heads % cache_->heads == 0,
            "KV heads must divide the query heads");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const Buffer& queries = *inputs[0];
    const size_t sequences = inputs[2]->size(), first_start = cache_->group * sequences;
    require(queries.width() == options_.query_heads * cache_->layout.head_size, "the queries do not match the heads");
    require(inputs[1]->size() == sequences + 1 && inputs[3]->size() > first_start + sequences,
            "each sequence needs a start and an end");
    const int32_t* query_starts = inputs[1]->indices(queries.rows() + 1, "a query start is out of range");
    const int32_t* lengths = inputs[2]->integers();
    const int32_t* block_starts =
        inputs[3]->indices(inputs[4]->size() + 1, "a block start is out of range") + first_start;
    const int32_t* blocks = inputs[4]->integers();
    require(query_starts[0] == 0 && query_starts[sequences] == queries.rows(), "each query needs a sequence");

    AttentionRun run(context, *cache_, options_, queries.floats(),
                     outputs[0]->resize_floats(queries.rows(), queries.width()));
    for (size_t i = 0; i < sequences; ++i) {
      const int query_count = query_starts[i + 1] - query_starts[i];
      require(query_count >= 0 && query_count <= lengths[i], "a sequence has more queries than tokens");
      require(int64_t(block_starts[i + 1] - block_starts[i]) * cache_->block_size >= lengths[i],
              "a sequence has too few blocks");
      // Only this group's blocks are checked, so that a layer's cost does not grow with the number of groups.
      const auto is_inside = [&](int32_t block) { return block >= 0 && block < cache_->block_count(); };
      require(std::all_of(blocks + block_starts[i], blocks + block_starts[i + 1], is_inside),
              "a block is outside the cache");
      run.add_sequence(query_starts[i], query_count, lengths[i], blocks + block_starts[i]);
    }
    run.run();
  }

 private:
  const std::shared_ptr<const KvCache> cache_;
  const AttentionOptions options_;
};

}  // namespace

std::shared_ptr<Op> make_paged_attention(std::shared_ptr<const KvCache> cache, const AttentionOptions& options) {
  return std::make_shared<PagedAttention>(std::move(cache), options);
}

}  // namespace octavo
