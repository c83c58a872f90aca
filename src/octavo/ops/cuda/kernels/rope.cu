// Head norms, the rotation and the write to the cache. INPUT and CACHE name types.
#include "numbers.cuh"

// A head's values after its norm, which is a row of weights, a row of biases, an epsilon and whether it centres.
class NormalizedHead {
 public:
  // The whole warp must make it.
  __device__ NormalizedHead(const INPUT* head, const float* norm) : head_(head), norm_(norm) {
    if (!norm) return;
    float sum = 0, squares = 0;
    for (int column = threadIdx.x % 32; column < HEAD_SIZE; column += 32) sum += to_float(head[column]);
    mean_ = norm[2 * HEAD_SIZE + 1] ? sum_over_lanes(sum) / HEAD_SIZE : 0;
    for (int column = threadIdx.x % 32; column < HEAD_SIZE; column += 32) {
      squares += (to_float(head[column]) - mean_) * (to_float(head[column]) - mean_);
    }
    factor_ = rsqrtf(sum_over_lanes(squares) / HEAD_SIZE + norm[2 * HEAD_SIZE]);
  }

  __device__ float operator[](int column) const {
    const float x = to_float(head_[column]);
    return norm_ ? (x - mean_) * factor_ * norm_[column] + norm_[HEAD_SIZE + column] : x;
  }

 private:
  const INPUT* head_;
  const float* norm_;
  float mean_ = 0, factor_ = 1;
};

// The grid is [tokens, tiles of heads], and a warp takes one head. A token whose slot is -1 writes no cache.
extern "C" __global__ void __launch_bounds__(kThreads)
    rope(const INPUT* qkv, const float* angles, const int* slots, INPUT* queries, CACHE* keys, CACHE* values,
         const float* query_norm, const float* key_norm, const float* value_norm, int pairs, float key_scale,
         float value_scale) {
  constexpr int kHeads = QUERY_HEADS + 2 * KV_HEADS;
  const Offset token = blockIdx.x, slot = slots[token];
  const int index = blockIdx.y * kWarps + threadIdx.x / 32;
  const bool is_query = index < QUERY_HEADS, is_value = index >= QUERY_HEADS + KV_HEADS;
  if (index >= kHeads || (!is_query && slot < 0)) return;
  const NormalizedHead head(qkv + (token * kHeads + index) * HEAD_SIZE,
                            is_query ? query_norm : (is_value ? value_norm : key_norm));
  for (int column = threadIdx.x % 32; column < HEAD_SIZE; column += 32) {
    float x = head[column];
    if (!is_value && column < 2 * pairs) {
      const int pair = column < pairs ? column : column - pairs;
      const float partner = column < pairs ? -head[pair + pairs] : head[pair];
      x = x * angles[2 * token * pairs + pair] + partner * angles[(2 * token + 1) * pairs + pair];
    }
    if (is_query) {
      store(queries[(token * QUERY_HEADS + index) * HEAD_SIZE + column], x);
    } else {
      const Offset place = (slot * KV_HEADS + (index - QUERY_HEADS) % KV_HEADS) * HEAD_SIZE + column;
      store((is_value ? values : keys)[place], x / (is_value ? value_scale : key_scale));
    }
  }
}
