#include "ops/convolution.h"

#include <cstring>

namespace octavo {
namespace {

// At a width of 4, a task's weights and the inputs in hand fit the first-level cache.
constexpr int kTaskChannels = 512;
constexpr int kTaskTokens = 64;
constexpr int kTokensAhead = 2;
static_assert(kMaxConvolutionWidth <= kTaskTokens, "only the first task of a chunk may read its source");

class Convolution : public Op {
 public:
  Convolution(std::shared_ptr<StateSlots> slots, int channels, int width, const std::vector<float>& weights,
              std::vector<float> bias, Activation activation)
      : Op("convolution", 3, 1),
        slots_(std::move(slots)),
        channels_(channels),
        width_(width),
        weights_(weights.size()),
        bias_(std::move(bias)),
        activation_(activation) {
    require(channels > 0 && width > 0 && width <= kMaxConvolutionWidth,
            "a convolution needs channels, and a width of 1 to 32");
    require(weights.size() == size_t(channels) * width, "a convolution's weights do not match its shape");
    require(bias_.empty() || int(bias_.size()) == channels, "a bias must have a value for each channel");
    require(slots_->slot_floats == size_t(channels) * (width - 1 + slots_->max_drafts),
            "the slots do not fit the convolution");
    bias_.resize(channels);
    for (int channel = 0; channel < channels; ++channel) {
      const int first = channel - channel % kTaskChannels, count = std::min(kTaskChannels, channels - first);
      for (int tap = 0; tap < width; ++tap) {
        weights_[first * width + tap * count + channel - first] = weights[channel * width + tap];
      }
    }
  }

  void run(Context& context, const Inputs& inputs, const Outputs& outputs) const override {
    require(inputs[0]->width() == channels_, "the input's width does not match the convolution");
    const float* input = inputs[0]->floats();
    const std::vector<StateChunk> chunks = slots_->begin_step(inputs[0]->rows(), *inputs[1], *inputs[2]);
    float* output = outputs[0]->resize_floats(inputs[0]->rows(), channels_);

    std::vector<std::pair<const StateChunk*, int>> pieces;
    for (const StateChunk& chunk : chunks) {
      if (!chunk.destination) {
        std::fill_n(output + size_t(chunk.first_row) * channels_, size_t(chunk.rows) * channels_, 0.f);
        continue;
      }
      for (int token = 0; token < std::max(chunk.rows, 1); token += kTaskTokens) pieces.emplace_back(&chunk, token);
    }
    const int parts = ceil_div(channels_, kTaskChannels);
    context.pool.for_each(int(pieces.size()) * parts, [&](int task, int) {
      const auto& piece = pieces[task / parts];
      convolve(context.kernels, *piece.first, piece.second, task % parts * kTaskChannels, input, output);
    });
  }

 private:
  void convolve(const Kernels& kernels, const StateChunk& chunk, int first_token, int channel, const float* input,
                float* output) const {
    static constexpr float kZeros[kTaskChannels] = {};
    const int count = std::min(kTaskChannels, channels_ - channel), kept = width_ - 1;
    const auto at = [&](int row) { return size_t(row) * channels_ + channel; };
    // Tokens before the chunk have negative numbers.
    const auto input_of = [&](int token) -> const float* {
      if (token >= 0) return input + at(chunk.first_row + token);
      return chunk.source ? chunk.source + at(chunk.accepted_count + kept + token) : kZeros;
    };
    for (int token = first_token; token < std::min(chunk.rows, first_token + kTaskTokens); ++token) {
      const float* taps[kMaxConvolutionWidth];
      for (int tap = 0; tap < width_; ++tap) taps[tap] = input_of(token - kept + tap);
      float* sums = output + at(chunk.first_row + token);
      const size_t ahead = token + kTokensAhead < chunk.rows ? kTokensAhead * channels_ : 0;
      kernels.convolve({taps, weights_.data() + channel * width_, bias_.data() + channel, width_, count, sums, ahead});
      if (activation_ != Activation::kIdentity) kernels.multiply(sums, activation_, nullptr, count, sums);
    }
    if (first_token > 0) return;
    // Within a slot, rows only move to the front.
    const int stored = kept + chunk.draft_count;
    for (int row = 0; row < stored; ++row) {
      std::memmove(chunk.destination + at(row), input_of(chunk.rows - stored + row), count * sizeof(float));
    }
  }

  const std::shared_ptr<StateSlots> slots_;
  const int channels_, width_;
  // [task's channels][width][channel]
  std::vector<float> weights_;
  std::vector<float> bias_;
  const Activation activation_;
};

}  // namespace

std::shared_ptr<Op> make_convolution(std::shared_ptr<StateSlots> slots, int channels, int width,
                                     const std::vector<float>& weights, std::vector<float> bias,
                                     Activation activation) {
  return std::make_shared<Convolution>(std::move(slots), channels, width, weights, std::move(bias), activation);
}

}  // namespace octavo
