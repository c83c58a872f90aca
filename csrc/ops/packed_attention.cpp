#include <numeric>

#include "ops/attention.h"

namespace octavo {
namespace {

// Lays the keys and values out in pages, as a cache that lasts for one call, and so shares the paged kernels.
class PackedAttention : public Op {
 public:
  PackedAttention(std::shared_ptr<KvCache> pages, const AttentionOptions& options, std::vector<Norm> head_norms)
      : Op("packed_attention", 3, 1),
        pages_(std::move(pages)),
        write_(make_rope_and_cache(pages_, options.query_heads, std::move(head_norms))),
        attend_(make_paged_attention(pages_, options)) {
    require(!options.takes_visible_ends, "packed attention takes no visible ends");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), segments = int(inputs[2]->size()) - 1, block_size = pages_->block_size;
    const int32_t* starts = inputs[2]->indices(rows + 1, "a segment's start is out of range");
    require(
        segments >= 0 && starts[0] == 0 && starts[segments] == rows && std::is_sorted(starts, starts + segments + 1),
        "the segments must cover the rows in order");
    auto& [queries, slots, lengths, block_starts, blocks] = context.op_buffers;
    int32_t* slot = slots.resize_integers(rows, 1);
    int32_t* length = lengths.resize_integers(segments, 1);
    int32_t* block_start = block_starts.resize_integers(segments + 1, 1);
    block_start[0] = 0;
    for (int i = 0; i < segments; ++i) {
      length[i] = starts[i + 1] - starts[i];
      block_start[i + 1] = block_start[i] + ceil_div(length[i], block_size);
      std::iota(slot + starts[i], slot + starts[i + 1], block_start[i] * block_size);
    }
    const int block_count = block_start[segments];
    int32_t* block = blocks.resize_integers(block_count, 1);
    std::iota(block, block + block_count, 0);
    if (block_count > pages_->block_count()) pages_->allocate(block_count);

    write_->run(context, {inputs[0], inputs[1], &slots}, {&queries});
    attend_->run(context, {&queries, inputs[2], &lengths, &block_starts, &blocks}, outputs);
  }

 private:
  const std::shared_ptr<KvCache> pages_;
  const std::shared_ptr<Op> write_, attend_;
};

}  // namespace

std::shared_ptr<Op> make_packed_attention(std::shared_ptr<KvCache> pages, const AttentionOptions& options,
                                          std::vector<Norm> head_norms) {
  return std::make_shared<PackedAttention>(std::move(pages), options, std::move(head_norms));
}

}  // namespace octavo
