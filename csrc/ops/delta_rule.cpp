#include "ops/delta_rule.h"

#include <cmath>

#include "runtime/denormals.h"

namespace octavo {
namespace {

// A head's columns are split among tasks until each thread can have about this many.
constexpr int kTasksPerThread = 4;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class DeltaRule : public Op {
 public:
  DeltaRule(std::shared_ptr<StateSlots> slots, const DeltaRuleShape& shape, std::vector<float> decay_rates,
            std::vector<float> step_bias)
      : Op("delta_rule", 4, 1),
        slots_(std::move(slots)),
        shape_(shape),
        decay_rates_(std::move(decay_rates)),
        step_bias_(std::move(step_bias)),
        key_width_(shape.key_heads * shape.key_size),
        value_width_(shape.value_heads * shape.value_size),
        state_floats_(size_t(shape.key_size) * shape.value_size),
        draft_floats_(shape.key_size + shape.value_size + 2) {
    require(shape.key_size > 0 && shape.value_size > 0, "a head cannot be empty");
    require(shape.key_heads > 0 && shape.value_heads > 0 && shape.value_heads % shape.key_heads == 0,
            "key heads must divide the value heads");
    require(int(decay_rates_.size()) == shape.value_heads && int(step_bias_.size()) == shape.value_heads,
            "each value head needs a decay rate and a step bias");
    require(slots_->slot_floats == draft_offset(shape.value_heads, 0), "the slots do not fit the delta rule");
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    const int rows = inputs[0]->rows(), heads = shape_.value_heads;
    require(inputs[0]->width() == 2 * key_width_ + value_width_, "the input's width does not match the heads");
    require(inputs[1]->rows() == rows && inputs[1]->width() == 2 * heads, "each token needs two gates for each head");
    const Tables tables{inputs[0]->floats(), inputs[1]->floats(), outputs[0]->resize_floats(rows, value_width_)};
    const std::vector<StateChunk> chunks = slots_->begin_step(rows, *inputs[2], *inputs[3]);

    std::vector<const StateChunk*> drafting;
    for (const StateChunk& chunk : chunks) {
      if (chunk.draft_count > 0) drafting.push_back(&chunk);
      if (!chunk.destination) {
        std::fill_n(tables.output + size_t(chunk.first_row) * value_width_, size_t(chunk.rows) * value_width_, 0.f);
      }
    }
    const std::vector<Piece> pieces = split(context, chunks, rows);
    context.reserve_for_threads(state_floats_);
    context.pool.for_each(int(pieces.size()), [&](int task, int thread) {
      advance(context.kernels, tables, pieces[task], context.floats_of(thread));
    });
    // Only now, since several tasks may have read the drafts that these replace.
    context.for_each_row(int(drafting.size()) * heads, slots_->max_drafts * draft_floats_,
                         [&](size_t task) { keep_drafts(tables, *drafting[task / heads], int(task % heads)); });
  }

 private:
  struct Tables {
    const float *qkv, *gates;
    float* output;
  };
  // Some columns of one head's state. They need nothing from the others.
  struct Piece {
    const StateChunk* chunk;
    int head, first_column, end_column;
  };

  std::vector<Piece> split(const Context& context, const std::vector<StateChunk>& chunks, int rows) const {
    const int tile = context.kernels.delta_columns, tiles = ceil_div(shape_.value_size, tile);
    const int64_t share = int64_t{rows} * shape_.value_heads * tiles / (kTasksPerThread * context.pool.thread_count());
    std::vector<Piece> pieces;
    for (const StateChunk& chunk : chunks) {
      if (!chunk.destination) continue;
      const int parts = ceil_div(tiles, int(std::clamp<int64_t>(share / std::max(chunk.rows, 1), 1, tiles)));
      const auto border = [&](int part) { return std::min(shape_.value_size, tiles * part / parts * tile); };
      for (int head = 0; head < shape_.value_heads; ++head) {
        for (int part = 0; part < parts; ++part) pieces.push_back({&chunk, head, border(part), border(part + 1)});
      }
    }
    return pieces;
  }

  void advance(const Kernels& kernels, const Tables& tables, const Piece& piece, float* scratch) const {
    // A state that nothing adds to decays through the denormal numbers.
    [[maybe_unused]] FlushDenormals flush;
    const StateChunk& chunk = *piece.chunk;
    const int first_draft = chunk.rows - chunk.draft_count;
    const size_t start = size_t(shape_.key_size) * piece.first_column, end = size_t(shape_.key_size) * piece.end_column;
    float* const kept = chunk.destination + piece.head * state_floats_;
    const float* state = chunk.source ? chunk.source + piece.head * state_floats_ : kept;
    if (!chunk.source) std::fill(kept + start, kept + end, 0.f);

    const auto take_in = [&](int first_token, int end_token, float* target) {
      for (int token = first_token; token < end_token; token += kDeltaTokens) {
        DeltaToken tokens[kDeltaTokens];
        const int count = std::min(kDeltaTokens, end_token - token);
        for (int i = 0; i < count; ++i) {
          tokens[i] = token + i < 0 ? accepted_token(chunk, piece.head, chunk.accepted_count + token + i)
                                    : new_token(tables, piece.head, chunk.first_row + token + i);
        }
        const size_t ahead = token + count < end_token ? kDeltaTokens * (2 * key_width_ + value_width_) : 0;
        kernels.advance_delta_rule(
            {tokens, count, shape_.key_size, piece.first_column, piece.end_column, state, target, ahead});
        state = target;
      }
    };
    take_in(-chunk.accepted_count, first_draft, kept);
    if (state != kept) std::copy(state + start, state + end, kept + start);
    take_in(first_draft, chunk.rows, scratch);
  }

  DeltaToken new_token(const Tables& tables, int head, size_t row) const {
    const int heads = shape_.value_heads;
    const int key_head = shape_.cycles_key_heads ? head % shape_.key_heads : head * shape_.key_heads / heads;
    const float *qkv = tables.qkv + row * (2 * key_width_ + value_width_), *gates = tables.gates + row * 2 * heads;
    const float* query = qkv + key_head * shape_.key_size;
    return {query,
            query + key_width_,
            qkv + 2 * key_width_ + head * shape_.value_size,
            tables.output + row * value_width_ + head * shape_.value_size,
            1 / (1 + std::exp(-gates[head])),
            std::exp(-decay_rates_[head] * softplus(gates[heads + head] + step_bias_[head]))};
  }

  // It has had its output, so any query will do.
  DeltaToken accepted_token(const StateChunk& chunk, int head, int draft) const {
    const float* key = chunk.source + draft_offset(head, draft);
    const float *value = key + shape_.key_size, *gates = value + shape_.value_size;
    return {key, key, value, nullptr, gates[0], gates[1]};
  }

  void keep_drafts(const Tables& tables, const StateChunk& chunk, int head) const {
    [[maybe_unused]] FlushDenormals flush;
    for (int draft = 0; draft < chunk.draft_count; ++draft) {
      const DeltaToken token = new_token(tables, head, chunk.first_row + chunk.rows - chunk.draft_count + draft);
      float* value = std::copy_n(token.key, shape_.key_size, chunk.destination + draft_offset(head, draft));
      float* gates = std::copy_n(token.value, shape_.value_size, value);
      gates[0] = token.beta;
      gates[1] = token.decay;
    }
  }

  size_t draft_offset(int head, int draft) const {
    return shape_.value_heads * state_floats_ + (size_t(head) * slots_->max_drafts + draft) * draft_floats_;
  }

  const std::shared_ptr<StateSlots> slots_;
  const DeltaRuleShape shape_;
  const std::vector<float> decay_rates_, step_bias_;
  const int key_width_, value_width_;
  const size_t state_floats_;
  const int draft_floats_;
};

}  // namespace

std::shared_ptr<Op> make_delta_rule(std::shared_ptr<StateSlots> slots, const DeltaRuleShape& shape,
                                    std::vector<float> decay_rates, std::vector<float> step_bias) {
  return std::make_shared<DeltaRule>(std::move(slots), shape, std::move(decay_rates), std::move(step_bias));
}

}  // namespace octavo
